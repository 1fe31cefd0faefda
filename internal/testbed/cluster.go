package testbed

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"
)

// Cluster is scripts/testcluster, with the hosts head and node01 to node03.
type Cluster struct {
	script string
	env    []string
	// keeper takes the cluster down when leash is closed, which also happens if the test process dies.
	keeper *exec.Cmd
	leash  io.Closer
}

var (
	clusterMutex sync.Mutex
	cluster      *Cluster
)

// Up returns the test run's one cluster, and starts it on first use. It calls Missing without root or Slurm.
func Up(t testing.TB) *Cluster {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "root, for the test cluster")
	}
	for _, tool := range []string{"slurmctld", "slurmd", "srun", "munged", "ip", "nft"} {
		Tool(t, tool)
	}
	clusterMutex.Lock()
	defer clusterMutex.Unlock()
	if cluster != nil {
		return cluster
	}
	root := Root(t)
	c := &Cluster{script: filepath.Join(root, "scripts", "testcluster")}
	c.env = []string{"TC_DIR=" + filepath.Join(Folder(t), "tc"), "TC_SHARE=" + scratch + ":" + root}
	if result := (Command{Args: []string{"unshare", "-p", "-f", "-m", "-n", "true"}}).Run(t); result.Code != 0 {
		Missing(t, "the right to create namespaces: "+result.Stderr)
	}
	Command{Args: []string{c.script, "up", "3"}, Env: c.env}.MustRun(t)
	c.keeper = exec.Command("setsid", "-w", "sh", "-c", `read -r _; exec "$0" down`, c.script)
	c.keeper.Env = append(os.Environ(), c.env...)
	leash, err := c.keeper.StdinPipe()
	if err == nil {
		err = c.keeper.Start()
	}
	if err != nil {
		Command{Args: []string{c.script, "down"}, Env: c.env}.MustRun(t)
		t.Fatal(err)
	}
	// The job's secret file belongs in the cluster's home, not in that of whoever runs the tests.
	c.env = append(c.env, "HOME="+Folder(t))
	c.leash, cluster = leash, c
	return c
}

// On returns a command that runs on a host. Launchers belong on "head". Signals do not reach it.
func (c *Cluster) On(host string, args ...string) Command {
	return Command{Args: slices.Concat([]string{c.script, "exec", host}, args), Env: slices.Clone(c.env)}
}

// Cut drops all packets of a node in silence, until heal is called or the test ends.
func (c *Cluster) Cut(t testing.TB, node string) (heal func()) {
	t.Helper()
	Command{Args: []string{c.script, "cut", node}, Env: c.env}.MustRun(t)
	heal = func() { Command{Args: []string{c.script, "heal", node}, Env: c.env}.MustRun(t) }
	t.Cleanup(heal)
	return heal
}

// Reboot loses a node without a word, and returns once it has booted again.
func (c *Cluster) Reboot(t testing.TB, node string) {
	t.Helper()
	Command{Args: []string{c.script, "reboot", node}, Env: c.env}.MustRun(t)
}

func stopCluster() error {
	if cluster == nil {
		return nil
	}
	if err := cluster.leash.Close(); err != nil {
		return err
	}
	if err := cluster.keeper.Wait(); err != nil {
		return fmt.Errorf("testcluster down: %w", err)
	}
	return nil
}

// MPI is one of the MPI installations that ringd is tested with.
type MPI struct {
	Name string
	// Hydra tells MPICH from Open MPI.
	Hydra bool

	suffix, cacheFolder string
}

// MPIs lists Debian's Open MPI 4 and MPICH 4, and conda-forge's versions 5 in the cache folder.
func MPIs() []MPI {
	return []MPI{
		{Name: "openmpi4", suffix: ".openmpi"},
		{Name: "openmpi5", cacheFolder: "ompi5"},
		{Name: "hydra4", Hydra: true, suffix: ".mpich"},
		{Name: "hydra5", Hydra: true, cacheFolder: "mpich5"},
	}
}

func (m MPI) tool(t testing.TB, name string) string {
	t.Helper()
	if m.cacheFolder != "" {
		return Cached(t, filepath.Join(m.cacheFolder, "bin", name))
	}
	return Tool(t, name+m.suffix)
}

// Mpirun returns the start of a command line that fills hosts, such as "node01:2,node02:1", or else,
// if hosts is empty, the allocation.
func (m MPI) Mpirun(t testing.TB, hosts string) []string {
	t.Helper()
	args, hostsFlag := []string{m.tool(t, "mpirun"), "--bind-to", "none"}, "-H"
	if m.Hydra {
		hostsFlag = "-hosts"
	}
	if hosts == "" {
		return args
	}
	return append(args, hostsFlag, hosts)
}

// Compile builds a C program against this MPI, and returns its path.
func (m MPI) Compile(t testing.TB, args ...string) string {
	t.Helper()
	program := filepath.Join(Folder(t), "program")
	compile := append([]string{m.tool(t, "mpicc"), "-o", program}, args...)
	if m.cacheFolder != "" {
		compile = append(compile, "-Wl,-rpath,"+filepath.Join(filepath.Dir(compile[0]), "..", "lib"))
	}
	Command{Args: compile, Env: []string{"OMPI_CC=cc", "MPICH_CC=cc"}}.MustRun(t)
	return program
}
