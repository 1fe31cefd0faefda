package launch

import (
	"fmt"
	"slices"

	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// isObstructed reports whether anything keeps nodes apart, other than a wrong secret that the launcher is about to mend.
func (n *Node) isObstructed() bool {
	return n.hasPort() && n.Daemon.Network().Obstructed() && (!n.SharesSecret || !n.secretsDiffer())
}

// hint says why ranks may never come, if this node has a reason to think so.
func (f *formation) hint() string {
	if f.join.Hint != "" || f.join.Subgroup != nil {
		return wire.Printable(f.join.Hint)
	}
	if len(f.waiting) > 1 || f.join.LocalSize <= 1 {
		return ""
	}
	return f.node.Daemon.Hint(f.join.LocalSize, f.node.now-f.began)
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
	f.launch.diagnose(progress.Missing, func(found *wire.Diagnosis) {
		if !f.ended {
			then(wire.Printable(message + diagnose.Summary(found)))
		}
	})
}

// known says who is missing, by their ids. It returns nil while the leader has not answered.
func (f *formation) known() *roster.Progress {
	var progress roster.Progress
	switch {
	case f.progress != nil:
		progress = *f.progress
	case f.asking != nil:
		return nil
	default:
		alone := roster.New()
		alone.Register(f.node.Daemon.Self(), f.registration())
		progress = alone.Progress(nil)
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
		text = f.known().Describe(f.join.Size)
	case f.asking != nil:
		text = fmt.Sprintf("%s has not reached the daemon of rank 0", f.node.Host)
		if len(f.join.Hosts) > 0 {
			text += " (" + f.join.Hosts[0] + ")"
		}
		if f.trouble != "" {
			text += ": " + f.trouble
		}
	default:
		return f.known().Describe(f.join.Size)
	}
	if network := f.node.Daemon.Network(); network != nil && network.Trouble() != "" {
		text += "; " + network.Trouble()
	}
	return text
}
