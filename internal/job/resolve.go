package job

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"

	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/job/pmi"
	"github.com/ringd/ringd/internal/job/pmix"
	"github.com/ringd/ringd/internal/settings"
)

// processName names the job of a process that has no launcher.
var processName = "alone/" + rand.Text()

// Resolve finds the job of a trainer or of its wrapper. Under an MPI launcher with several nodes it waits
// until every rank has called it, within ctx and the start timeout; that happens once per process.
func Resolve(ctx context.Context, id env.Identity, s settings.Settings) (Job, error) {
	if id.Launcher == "ringd" {
		return inherit(id, os.Getenv)
	}
	j := fromIdentity(id)
	j.OneNode = isOnOneNode(id, s)
	j.ID, j.Seeds = route(id, s, j.OneNode)
	if id.Launcher == "slurm" && !j.OneNode && s.Job == "" && s.Join == "" && s.Secret == "" && s.SecretFile == "" {
		home, err := readSecret(s)
		j.SharesSecret = stepChannel(id.Rank) != nil
		if err != nil && !j.SharesSecret {
			return Job{}, err
		}
		if err != nil {
			home = newSecret() // it differs on every node, so the daemons will ask for rank 0's
		}
		j.Secret = stepSecret(home, j.ID)
	}
	if id.Size == 0 || j.ID == "" || j.Seeds == nil && !j.OneNode {
		if err := j.askLauncher(ctx, id, s); err != nil {
			return Job{}, err
		}
	}
	return j.finish(s)
}

// Standing finds the job of a daemon that was started by hand and serves any number of launches.
// It never speaks to the launcher. Rank and Size count the daemons' own step.
func Standing(id env.Identity, s settings.Settings) (Job, error) {
	j := fromIdentity(id)
	if j.Hosts == nil {
		j.Hosts = id.AllocationHosts
	}
	switch {
	case s.Job != "":
		j.ID = "job/" + s.Job
	case id.Allocation != "":
		j.ID = id.Allocation
	case s.Join != "":
		j.ID = joinName(id, s)
	default:
		return Job{}, errors.New("a daemon outside Slurm cannot tell which job it serves: " +
			"give it and its trainers the same --job NAME, and on several nodes the same --join HOST:PORT")
	}
	switch {
	case s.Join != "":
		j.Seeds = []string{s.Join}
	case len(j.Hosts) > 1 || len(j.Hosts) == 1 && s.NodeName != "":
		j.Seeds = j.Hosts
	case len(j.Hosts) == 1 || isOnOneNode(id, s):
		j.OneNode = true
	default:
		return Job{}, fmt.Errorf("%s tells daemons of no first peer: give them all the same --join HOST:PORT", id.Launcher)
	}
	return j.finish(s)
}

func fromIdentity(id env.Identity) Job {
	return Job{Allocation: id.Allocation, AllocationHosts: id.AllocationHosts, Hosts: id.Hosts,
		Rank: id.Rank, Size: id.Size, LocalRank: id.LocalRank, LocalSize: id.LocalSize}
}

// isOnOneNode reports whether one daemon serves all ranks. It must give them all the same answer.
func isOnOneNode(id env.Identity, s settings.Settings) bool {
	switch {
	case id.Size == 1:
		return true
	case s.NodeName != "" || id.Size == 0:
		return false
	}
	return id.LocalSize == id.Size || len(id.Hosts) == 1 || usesMaster(id) && s.Join == "" && isLoopback(id.MasterAddr)
}

// usesMaster reports whether MASTER_ADDR is the launcher's. Elsewhere it is a script's, and jobs may share it.
func usesMaster(id env.Identity) bool { return id.Launcher == "torchrun" || id.Launcher == "plain" }

func isLoopback(host string) bool {
	address, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return host == "localhost" || err == nil && address.IsLoopback()
}

// route returns as much of the job's name and seeds as variables and settings give.
func route(id env.Identity, s settings.Settings, oneNode bool) (name string, seeds []string) {
	switch {
	case id.Launcher == "slurm":
		name, seeds = id.Allocation+"/step/"+id.Launch, id.Hosts
	case s.Join != "":
		name = joinName(id, s)
	case usesMaster(id) && id.MasterAddr != "":
		name, seeds = masterRoute(id)
	case id.Size == 1:
		name = processName
	case oneNode:
		name = localName(id)
	}
	if s.Job != "" {
		name = "job/" + s.Job
	}
	if s.Join != "" {
		seeds = []string{s.Join}
	}
	return name, seeds
}

func joinName(id env.Identity, s settings.Settings) string {
	return strings.TrimSuffix("join/"+s.Join+"/"+id.Allocation, "/")
}

func masterRoute(id env.Identity) (name string, seeds []string) {
	return "master/" + digest(id.Launch, id.MasterAddr, id.MasterPort, id.Allocation), []string{strings.Trim(id.MasterAddr, "[]")}
}

// localName names a launch on one node without asking the launcher. It is empty if the variables do not suffice.
func localName(id env.Identity) string {
	launch := id.Launch
	if pid := pmi.ServerPID(os.LookupEnv); id.Launcher == "hydra" && pid > 0 {
		// Hydra starts one proxy per launch and node.
		launch = fmt.Sprint(pid)
	}
	if launch == "" {
		return ""
	}
	return id.Launcher + "/" + digest(launch, id.Allocation)
}

// askLauncher fills in what route left open.
func (j *Job) askLauncher(ctx context.Context, id env.Identity, s settings.Settings) error {
	open := protocolOf(id)
	if open == nil && id.MasterAddr != "" {
		name, seeds := masterRoute(id)
		j.ID, j.Seeds = cmp.Or(j.ID, name), seeds
		return nil
	}
	if open == nil {
		return fmt.Errorf("rank %d of %d (launcher: %s) cannot find the other ranks: "+
			"set MASTER_ADDR and MASTER_PORT, or RINGD_JOIN=HOST:PORT, to the first node on every rank", id.Rank, id.Size, id.Launcher)
	}
	answer, err := launcher.exchange(ctx, open, id, s, func() (string, error) { return NewUniqueID(s) })
	if errors.Is(err, pmix.ErrNoLibrary) && id.Size > 0 && (id.MasterAddr != "" || id.AllocationHosts != nil) {
		// Unlike the rest of the launch's name, its namespace is the same on all nodes.
		j.ID = cmp.Or(j.ID, id.Launcher+"/"+digest(os.Getenv("PMIX_NAMESPACE"), id.MasterAddr, id.MasterPort, id.Allocation))
		j.Seeds = id.AllocationHosts
		if id.MasterAddr != "" && !isLoopback(id.MasterAddr) {
			j.Seeds = append([]string{strings.Trim(id.MasterAddr, "[]")}, j.Seeds...)
		}
		if j.Seeds != nil {
			return nil
		}
	}
	if err != nil {
		return fmt.Errorf("rank %d could not get the job's id from its launcher (%s): %w", id.Rank, id.Launcher, err)
	}
	shared, err := FromUniqueID(answer.value, answer.rank, answer.size, s)
	if err != nil {
		return err
	}
	id.Rank, id.Size = answer.rank, answer.size
	if answer.localSize > 0 {
		id.LocalRank, id.LocalSize = answer.localRank, answer.localSize
		j.LocalRank, j.LocalSize = id.LocalRank, id.LocalSize
	}
	j.Rank, j.Size, j.OneNode = id.Rank, id.Size, isOnOneNode(id, s)
	if j.Seeds == nil {
		j.Seeds = shared.Seeds
	}
	// A job that the user named may include processes of other launches, which lack this secret.
	if j.ID == "" {
		j.ID, j.Secret = shared.ID, shared.Secret
	}
	return nil
}

// finish gives a job on several nodes its secret, and makes the layout of a job on one node agree with that.
func (j Job) finish(s settings.Settings) (Job, error) {
	if j.OneNode {
		j.Secret, j.Seeds = nil, nil
		if j.LocalSize != 0 && j.LocalSize != j.Size {
			// Several launcher agents share this machine, and each counts only its own ranks.
			j.LocalSize = 0
			return j, nil
		}
		j.LocalSize = j.Size
		if j.LocalRank < 0 {
			j.LocalRank = j.Rank
		}
		return j, nil
	}
	if j.Secret == nil {
		secret, err := readSecret(s)
		if err != nil {
			return Job{}, err
		}
		j.Secret = secret
	}
	return j, nil
}
