package supervise

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/gpu/gpubind"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
)

const (
	loopback = "127.0.0.1"
	// MASTER_PORT lies below the ports of the daemons and those that the kernel hands out.
	firstMasterPort, masterPorts = 12000, 8000
	lookupTimeout                = 2 * time.Second
)

func (o Options) childEnviron(j job.Job, s settings.Settings, gpuTurn int, masterAddr, masterPort string) (environment, error) {
	child := make(environment)
	childSettings := s
	if o.BindGPU {
		// The list has been applied, and would not fit the one GPU that is left.
		childSettings.Devices = ""
	}
	child.add(childSettings.ReplaceIn(os.Environ())...)
	if o.BindGPU {
		device, err := gpubind.Pick(gpuTurn, os.LookupEnv, gpubind.Uncounted, s.Devices)
		if err != nil {
			return nil, fmt.Errorf("rank %d: %w", j.Rank, err)
		}
		if device.Ordinal >= 0 {
			child[gpubind.Variable] = device.Visible
		}
	}
	for _, name := range o.Consumed {
		delete(child, name)
	}
	if (s.Watch || s.ReplaceBackend) && s.MinRanks == 0 && !child.addLayers() && j.Rank == 0 {
		s.Logger(process.Stderr).Info("MPI and JAX programs are left alone, since " + mpiLayer + " is not installed with this program")
	}
	child.add(j.Environ()...)
	child["RANK"], child["WORLD_SIZE"] = strconv.Itoa(j.Rank), strconv.Itoa(j.Size)
	child["MASTER_ADDR"], child["MASTER_PORT"] = masterAddr, masterPort
	child.setOrDelete("LOCAL_RANK", child["RINGD_TASK_LOCAL_RANK"])
	child.setOrDelete("LOCAL_WORLD_SIZE", child["RINGD_TASK_LOCAL_SIZE"])
	if masterPort != os.Getenv("MASTER_PORT") {
		// No torchrun agent serves a store on this port, so rank 0 must.
		delete(child, "TORCHELASTIC_USE_AGENT_STORE")
	}
	return child, nil
}

// launcherMaster returns where torch's env:// store is to be: on rank 0's host, unless the user has chosen.
func launcherMaster(ctx context.Context, id env.Identity, j job.Job) (host, port string) {
	setByOuterRun := os.Getenv("RINGD_TASK_RANK") != "" && !slices.Contains([]string{"ringd", "torchrun", "plain"}, id.Launcher)
	if !setByOuterRun {
		host, port = id.MasterAddr, id.MasterPort
	}
	if host == "" {
		host = firstHost(ctx, j)
	}
	return host, cmp.Or(port, strconv.Itoa(masterPort(j.ID, 0)))
}

func firstHost(ctx context.Context, j job.Job) string {
	if j.OneNode {
		return loopback
	}
	if len(j.Hosts) > 0 && slices.Equal(j.Hosts, j.Seeds) {
		return j.Hosts[0]
	}
	if host, _, err := net.SplitHostPort(j.Seeds[0]); err == nil {
		return host
	}
	// torch tries only one address. A name that resolves is what the site routes, so it beats rank 0's guess.
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	name := j.Seeds[len(j.Seeds)-1]
	if _, err := netip.ParseAddr(name); err != nil {
		if found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", name); err == nil && !found[0].IsLoopback() {
			return name
		}
	}
	return j.Seeds[0]
}

func masterPort(jobID string, attempt int) int {
	return firstMasterPort + (int(crc32.ChecksumIEEE([]byte(jobID)))+attempt)%masterPorts
}

func freeMasterPort(ctx context.Context, jobID string) (port int, err error) {
	for attempt := range 100 {
		port = masterPort(jobID, attempt)
		var probe net.Listener
		probe, err = new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(loopback, strconv.Itoa(port)))
		if err == nil {
			return port, probe.Close()
		}
	}
	return 0, fmt.Errorf("found no free port for MASTER_PORT: %w", err)
}

type environment map[string]string

func (e environment) add(entries ...string) {
	for _, entry := range entries {
		if name, value, ok := strings.Cut(entry, "="); ok {
			e[name] = value
		}
	}
}

func (e environment) setOrDelete(name, value string) {
	e[name] = value
	if value == "" {
		delete(e, name)
	}
}

// sealed returns the finished list. It records the launchers that are outside the child, and those of torch's variables that the child would
// lack without ringd. The Python package withdraws these where a library wants to set them itself.
func (e environment) sealed() []string {
	supplied := map[string]string{}
	for name := range strings.FieldsSeq("RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR MASTER_PORT") {
		if e[name] != "" && os.Getenv(name) == "" {
			supplied[name] = e[name]
		}
	}
	record, _ := json.Marshal(supplied) // which takes any text
	e["RINGD_TASK_SUPPLIED"] = string(record)
	delete(e, "RINGD_TASK_MEMBER") // a rank that runs this command asks for a new job
	e.add(env.Stamp(func(name string) (string, bool) {
		value, ok := e[name]
		return value, ok
	}))
	entries := make([]string, 0, len(e))
	for name, value := range e {
		entries = append(entries, name+"="+value)
	}
	slices.Sort(entries)
	return entries
}
