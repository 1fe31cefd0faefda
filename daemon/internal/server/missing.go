package server

import (
	"context"
	"fmt"
	"slices"

	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/internal/wire"
)

// These say why a group has not formed yet.

// obstructed leaves out a wrong secret that the launcher is about to mend.
func (f *formation) obstructed() bool {
	return f.mesh != nil && f.mesh.Obstructed() && (!f.job.SharesSecret || !f.divided())
}

// hint says why ranks may never come, if this node has a reason to think so.
func (f *formation) hint() string {
	if f.join.Hint != "" || f.join.Subgroup != nil {
		return wire.Printable(f.join.Hint)
	}
	if len(f.waiting) > 1 || f.join.LocalSize <= 1 || len(f.connections) > 2 {
		return ""
	}
	// Abstract sockets belong to a network namespace, and the usual private one has only loopback.
	if addrs, _ := netaddr.Local(""); len(addrs) > 0 && f.now-f.began < f.settings.DeadAfter {
		return ""
	}
	return fmt.Sprintf("only one of this node's %d ranks has reached its daemon; if they run in containers, these must share a network namespace", f.join.LocalSize)
}

// explained ends a sentence with who is missing, and for a subgroup with what keeps them.
func (f *formation) explained(start string, then func(message string)) {
	message, progress := start+f.describe(), f.known()
	if hint := f.hint(); hint != "" {
		message += "; " + hint
	}
	if f.join.Subgroup == nil || progress == nil {
		then(message)
		return
	}
	f.background(func() {
		found := f.trace(context.Background(), traceOrder{f.name.job, progress.Missing})
		f.locked(func() {
			if !f.ended {
				then(wire.Printable(message + diagnose.Summary(&found)))
			}
		})
	})
}

// known says who is missing, by their ids. It returns nil while the leader has not answered.
func (f *formation) known() *roster.Progress {
	var progress roster.Progress
	switch {
	case f.progress != nil:
		progress = *f.progress
	case f.registering:
		return nil
	default:
		alone := roster.New()
		alone.Register(f.local, f.registration())
		progress = alone.Progress()
	}
	if f.join.Subgroup != nil {
		ids, ranks := slices.Sorted(slices.Values(f.join.Subgroup.IDs)), progress.Missing
		progress.Missing = nil
		for _, rank := range ranks {
			progress.Missing = append(progress.Missing, ids[min(max(rank, 0), len(ids)-1)])
		}
	}
	return &progress
}

func (f *formation) describe() string {
	var text string
	switch {
	case f.applied:
		return "the job is running, and has not admitted this rank; its ranks must call admit, as ringd.elastic does"
	case f.progress != nil:
		text = f.known().Describe(f.join.Size, f.join.Hosts)
	case f.registering:
		text = fmt.Sprintf("%s has not reached the daemon of rank 0", f.local.Host)
		if len(f.join.Hosts) > 0 {
			text += " (" + f.join.Hosts[0] + ")"
		}
		if f.trouble != "" {
			return text + ": " + f.trouble
		}
	default:
		return f.known().Describe(f.join.Size, nil)
	}
	if f.mesh != nil && f.mesh.Trouble() != "" {
		text += ": " + f.mesh.Trouble()
	}
	return text
}
