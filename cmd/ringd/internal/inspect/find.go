// Package inspect finds a user's running jobs, and describes them for ringd status and ringd top.
package inspect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// answerWithin leaves a daemon time to give up on its own silent peers.
	answerWithin = 3 * time.Second
	// mostAtOnce bounds the open connections.
	mostAtOnce = 64
)

// Snapshot is what this machine's daemons say at one moment.
type Snapshot struct {
	// Jobs has one entry per job, however many of its daemons run here.
	Jobs   []wire.Status
	Silent []SilentDaemon
}

type daemon struct {
	socket string
	status *wire.Status
}

// Collect surveys the jobs that a name matches, or all if it is empty.
func Collect(ctx context.Context, name string) (Snapshot, error) {
	table, err := os.ReadFile("/proc/net/unix")
	if err != nil {
		return Snapshot{}, fmt.Errorf("cannot list this node's sockets: %w", err)
	}
	var snapshot Snapshot
	var mu sync.Mutex
	byJob := map[string][]daemon{}
	inParallel(listeners(string(table), path.Dir(job.SocketName("", ""))+"/"), func(socket string) {
		status, silent := probe(ctx, socket)
		mu.Lock()
		defer mu.Unlock()
		if silent != nil {
			snapshot.Silent = append(snapshot.Silent, *silent)
		} else if status != nil && matches(status, name) {
			byJob[status.Job] = append(byJob[status.Job], daemon{socket, status})
		}
	})
	inParallel(slices.Collect(maps.Values(byJob)), func(daemons []daemon) {
		status := survey(ctx, daemons)
		mu.Lock()
		defer mu.Unlock()
		snapshot.Jobs = append(snapshot.Jobs, status)
	})
	slices.SortFunc(snapshot.Jobs, func(a, b wire.Status) int { return cmp.Compare(a.Job, b.Job) })
	slices.SortFunc(snapshot.Silent, func(a, b SilentDaemon) int { return a.Pid - b.Pid })
	return snapshot, context.Cause(ctx)
}

func inParallel[T any](items []T, work func(T)) {
	var working sync.WaitGroup
	room := make(chan struct{}, mostAtOnce)
	for _, item := range items {
		room <- struct{}{}
		working.Go(func() {
			work(item)
			<-room
		})
	}
	working.Wait()
}

// listeners finds the listening sockets in the text of /proc/net/unix, where accepted connections have the same names.
func listeners(table, prefix string) (sockets []string) {
	const flagsField, nameField, accepting = 3, 7, "00010000"
	for line := range strings.Lines(table) {
		if fields := strings.Fields(line); len(fields) == nameField+1 && fields[flagsField] == accepting && strings.HasPrefix(fields[nameField], prefix) {
			sockets = append(sockets, fields[nameField])
		}
	}
	slices.Sort(sockets)
	return slices.Compact(sockets)
}

// probe returns a daemon's own status, or why it gave none. It returns neither if the socket has gone, or is another user's.
func probe(ctx context.Context, socket string) (*wire.Status, *SilentDaemon) {
	raw, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return nil, nil
	}
	conn, err := wire.NewConn(raw.(*net.UnixConn))
	if err != nil {
		return nil, nil
	}
	conn.Close()
	watcher := process.Watch(conn.Pid)
	defer watcher.Close()
	if watcher.State() == process.Stopped {
		return nil, &SilentDaemon{Pid: conn.Pid, Reason: "it is stopped"}
	}
	status, err := Ask(ctx, socket, true)
	if err != nil && ctx.Err() != nil {
		return nil, &SilentDaemon{Pid: conn.Pid, Reason: "it is too busy, or stuck"}
	}
	if err != nil && !errors.Is(err, attach.ErrAbsent) {
		return nil, &SilentDaemon{Pid: conn.Pid, Reason: err.Error()}
	}
	return status, nil
}

// Ask gets one daemon's status, less any group that is malformed. A local one has only that node's reports.
func Ask(ctx context.Context, socket string, local bool) (*wire.Status, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, answerWithin, fmt.Errorf("%v have passed", answerWithin))
	defer cancel()
	conn, reply, err := attach.Ask(ctx, socket, wire.Request{Status: true, Local: local})
	if err != nil {
		return nil, err
	}
	conn.Close()
	if reply.Status == nil {
		return nil, errors.New("its answer holds no status")
	}
	sanitize(reply.Status)
	return reply.Status, nil
}

// sanitize drops what has an index out of range, and cuts stacks that are too long.
func sanitize(status *wire.Status) {
	for _, diagnosis := range status.Diagnoses {
		for i := range diagnosis.Culprits {
			diagnosis.Culprits[i].Where.Clean()
		}
	}
	status.Groups = slices.DeleteFunc(status.Groups, func(group wire.GroupStatus) bool {
		_, err := group.Layout.Topology(0)
		return err != nil
	})
	for i := range status.Groups {
		group := &status.Groups[i]
		isNoNode := func(node int) bool { return node < 0 || node >= len(group.Layout.Nodes) }
		group.Reports = slices.DeleteFunc(group.Reports, func(report wire.NodeReport) bool { return isNoNode(report.Node) })
		for j := range group.Reports {
			report := &group.Reports[j]
			report.Links = slices.DeleteFunc(report.Links, func(link wire.LinkReport) bool { return isNoNode(link.Peer) })
			report.Ranks = slices.DeleteFunc(report.Ranks, func(rank wire.RankReport) bool { return rank.Rank < 0 || rank.Rank >= len(group.Layout.Members) })
		}
	}
}

// survey asks as few of a job's daemons as it takes to see each of their launches.
func survey(ctx context.Context, daemons []daemon) wire.Status {
	slices.SortFunc(daemons, func(a, b daemon) int { return cmp.Compare(a.status.Host, b.status.Host) })
	merged := *daemons[0].status
	merged.Groups, merged.Forming = nil, nil
	isNew := func(group wire.GroupStatus) bool {
		return !slices.ContainsFunc(merged.Groups, func(known wire.GroupStatus) bool { return known.Layout.Group == group.Layout.Group })
	}
	isUnseen := func(group wire.GroupStatus) bool {
		return !slices.ContainsFunc(merged.Groups, func(known wire.GroupStatus) bool { return known.Layout.Job == group.Layout.Job })
	}
	for _, d := range daemons {
		status := d.status
		if slices.ContainsFunc(status.Groups, isUnseen) {
			if full, err := Ask(ctx, d.socket, false); err == nil { // otherwise the other nodes show as silent
				status, merged.Diagnoses = full, append(merged.Diagnoses, full.Diagnoses...)
			}
		}
		for _, group := range status.Groups {
			if isNew(group) {
				merged.Groups = append(merged.Groups, group)
			}
		}
		if theirs := status.Restarts; theirs != nil && (merged.Restarts == nil || theirs.Count > merged.Restarts.Count) {
			merged.Restarts = theirs
		}
		merged.Forming, merged.LastFault = append(merged.Forming, status.Forming...), cmp.Or(merged.LastFault, status.LastFault)
	}
	slices.Sort(merged.Forming)
	merged.Forming = slices.Compact(merged.Forming)
	slices.SortFunc(merged.Groups, func(a, b wire.GroupStatus) int {
		return cmp.Or(cmp.Compare(a.Layout.Job, b.Layout.Job), min(len(a.Layout.Name), 1)-min(len(b.Layout.Name), 1), cmp.Compare(a.Label, b.Label),
			slices.CompareFunc(a.Layout.Members, b.Layout.Members, func(a, b wire.Member) int { return a.ID - b.ID }), cmp.Compare(a.Layout.Group, b.Layout.Group))
	})
	return merged
}

// IsSlurmJob reports whether a name is a Slurm job id, or that of an array's element.
func IsSlurmJob(name string) bool {
	array, element, isElement := strings.Cut(name, "_")
	_, arrayErr := strconv.ParseUint(array, 10, 32)
	_, elementErr := strconv.ParseUint(element, 10, 32)
	return arrayErr == nil && (!isElement || elementErr == nil)
}

// slurmJob takes the number from an allocation's name, "slurm/CLUSTER/JOB/RESTARTS".
func slurmJob(allocation string) string {
	if parts := strings.Split(allocation, "/"); len(parts) >= 4 {
		return parts[len(parts)-2]
	}
	return ""
}

// matches accepts a Slurm job id, the name given to --job, and the start of a job's id.
func matches(status *wire.Status, name string) bool {
	if status.Job == "job/"+name || strings.HasPrefix(status.Job, "job/"+name+"/local/") {
		return true
	}
	if IsSlurmJob(name) {
		return slurmJob(status.Allocation) == name
	}
	return strings.HasPrefix(status.Job, name)
}
