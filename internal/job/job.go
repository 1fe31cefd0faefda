// Package job turns who a process is into what it and its daemon need: the job's name, its secret and
// where to find a first peer.
package job

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"os"
)

// Job is one process's view of its job.
type Job struct {
	// ID is the same on all ranks, and differs between jobs, steps, array elements and requeues. It is no secret.
	ID string `msgpack:"id"`
	// Allocation is the ID of daemons that run in a Slurm step of their own. It is empty outside Slurm.
	Allocation      string   `msgpack:"allocation"`
	AllocationHosts []string `msgpack:"allocation_hosts"`
	// Secret is nil if OneNode.
	Secret []byte `msgpack:"secret"`
	// SharesSecret says that the tasks can take rank 0's secret through the launcher, should theirs differ.
	SharesSecret bool `msgpack:"shares_secret"`
	// Seeds holds where a first peer may be, best first: a host or a literal IP, whose ports derive from
	// ID, or "host:port". It is nil if OneNode.
	Seeds []string `msgpack:"seeds"`
	// Hosts holds the nodes that run ranks, if they are known.
	Hosts []string `msgpack:"hosts"`
	// OneNode says that all ranks are known to share one daemon.
	OneNode bool `msgpack:"one_node"`
	Rank    int  `msgpack:"rank"`
	Size    int  `msgpack:"size"`
	// LocalRank is -1 and LocalSize is 0 where they are unknown.
	LocalRank int `msgpack:"local_rank"`
	LocalSize int `msgpack:"local_size"`
	// Generation counts from 1 where all ranks restart together, and is zero elsewhere.
	Generation int `msgpack:"generation"`
}

// CountNodes guesses how many run a job's ranks. With nothing to go by, each rank counts as one.
func CountNodes(hosts []string, size, localSize int) int {
	return cmp.Or(len(hosts), size/max(localSize, 1))
}

// Launch is the name under which the groups of one generation of a job form. Each has its own, so that they cannot meet.
func Launch(id string, generation int) string {
	if generation == 0 {
		return id
	}
	return fmt.Sprintf("%s/run/%d", id, generation)
}

// SocketName returns the abstract Unix socket of the daemon that serves a job on this node.
// nodeName is the setting of that name, and usually empty.
func SocketName(id, nodeName string) string {
	return fmt.Sprintf("@ringd/%d/%s", os.Getuid(), digest(id, nodeName))
}

// digest returns 32 hex digits that depend on each part and on where it ends.
func digest(parts ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return hex.EncodeToString(sum[:16])
}
