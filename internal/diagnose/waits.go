package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// StallAfter is when a wait is no longer the ordinary kind.
	StallAfter = 200 * time.Millisecond
	// inertAfter is far longer than a driver's naps.
	inertAfter = 2 * time.Second
)

// Wait is some ranks waiting for others. Ranks are given by their ids.
type Wait struct {
	Call             string
	Waiting, Missing []int
	// Blocked lists the waiting ranks whose programs have been held up by it for a while.
	Blocked []int
	// Harmless marks a send, a receive or a watched call that holds no program up. Such a call may stay pending for good.
	Harmless bool
	// Host is where the first missing rank runs.
	Host string
	For  time.Duration
	// Where is the call with its group, Reason completes "waiting for ...", and Text is the whole sentence.
	Where, Reason, Text string

	// isBackends marks a call whose data ringd does not move.
	isBackends bool
}

type match func(*wire.RankReport) bool

// Waits lists the collectives that ranks are waiting in, newest first, then Recover, then each send and receive.
func (s *Survey) Waits() (waits []Wait) {
	calls := map[uint64]*plan.Signature{}
	for _, report := range s.Ranks {
		if report.Pending != nil && !report.Recovering {
			calls[report.Pending.Seq] = cmp.Or(calls[report.Pending.Seq], report.Pending)
		}
	}
	for _, seq := range slices.Backward(slices.Sorted(maps.Keys(calls))) {
		inCall := func(r *wire.RankReport) bool {
			return r.Pending != nil && r.Pending.Seq == seq && !r.Recovering && r.Stopped == 0
		}
		missing := append(s.where(func(r *wire.RankReport) bool { return r.Finished <= seq && !inCall(r) }), s.Silent...)
		if len(missing) == 0 {
			missing = s.where(func(r *wire.RankReport) bool { return inCall(r) && lags(r) })
		}
		waiting := s.where(func(r *wire.RankReport) bool { return inCall(r) && !slices.Contains(missing, r.Rank) })
		waits = s.add(waits, calls[seq].Name(), wire.AwaitsCollective, waiting, missing)
	}
	missing := s.where(func(r *wire.RankReport) bool { return !r.Recovering })
	waits = s.add(waits, "Recover", 0, s.where(func(r *wire.RankReport) bool { return r.Recovering }), append(missing, s.Silent...))
	for _, report := range s.Ranks {
		if report.Mail != nil && !report.Recovering && report.Stopped == 0 {
			call := fmt.Sprintf("a %v with tag %d", report.Mail.Kind, report.MailTag)
			waits = s.add(waits, call, wire.AwaitsMail, []int{report.Rank}, s.partners(&report))
		}
	}
	return s.addMPI(s.addBackend(waits))
}

// Behind returns a wait for the ranks that have yet to make a watched call, when the rank that waited for them is gone.
func (s *Survey) Behind(seq uint64) Wait {
	missing := s.where(func(r *wire.RankReport) bool { return r.Finished <= seq && !r.InBackend && !r.Uncounted })
	if len(missing) == 0 {
		return Wait{}
	}
	return Wait{Missing: s.ids(missing), Host: s.layout.Host(missing[0]), Reason: s.name(missing)}
}

// addBackend adds the ranks whose calls are all agreed, and that a watched backend holds up nevertheless.
func (s *Survey) addBackend(waits []Wait) []Wait {
	held := func(r *wire.RankReport) bool {
		return r.InBackend && r.Pending == nil && r.Mail == nil && r.MPI == nil && !r.Recovering && r.Stopped == 0
	}
	before, missing := len(waits), slices.Concat(s.stopped, s.Silent)
	waits = s.add(waits, "a call that its backend has launched", 0, s.where(held), missing)
	if len(waits) > before && len(missing) == 0 {
		wait := waits[before]
		wait.Reason, wait.Blocked, wait.isBackends = "that backend, or for a GPU", nil, true
		waits[before] = wait.worded()
	}
	return waits
}

// lags reports whether a rank is in a call, and yet cannot do its part.
func lags(r *wire.RankReport) bool {
	return r.Inert >= inertAfter || r.Awaits&wire.AwaitsDevice != 0 || r.Stopped > 0
}

// partners lists those whom a send or receive waits for. That is nobody once the partner is in the matching call.
func (s *Survey) partners(own *wire.RankReport) []int {
	names := func(r *wire.RankReport, other int) bool { return r.Mail.Root < 0 || int(r.Mail.Root) == other }
	if root := int(own.Mail.Root); root >= 0 && root < len(s.layout.Members) {
		if r := s.of(root); r != nil && r.Mail != nil && r.Mail.Kind != own.Mail.Kind && r.MailTag == own.MailTag && names(r, own.Rank) && !lags(r) {
			return nil
		}
		return []int{root}
	}
	return append(s.where(func(r *wire.RankReport) bool { return r.Rank != own.Rank || len(s.layout.Members) == 1 }), s.Silent...)
}

// of returns a rank's report, or nil.
func (s *Survey) of(rank int) *wire.RankReport {
	if index, found := slices.BinarySearchFunc(s.Ranks, rank, func(r wire.RankReport, rank int) int { return r.Rank - rank }); found {
		return &s.Ranks[index]
	}
	return nil
}

// add appends a wait, which blocks the ranks that await its kind of call.
func (s *Survey) add(waits []Wait, call string, kind wire.Awaits, waiting, missing []int) []Wait {
	if len(waiting) == 0 {
		return waits
	}
	slices.Sort(missing)
	wait := Wait{Call: call, Where: call + s.place, Waiting: s.ids(waiting), Missing: s.ids(missing)}
	for i, rank := range waiting {
		report := s.of(rank)
		wait.For = max(wait.For, report.Stalled)
		if report.Stalled >= StallAfter && (kind == 0 || (report.Awaits&kind != 0 && !lags(report))) {
			wait.Blocked = append(wait.Blocked, wait.Waiting[i])
		}
	}
	pending := s.of(waiting[0]).Pending
	isWatched := kind == wire.AwaitsCollective && pending.Flags&plan.Watched != 0
	wait.Harmless = len(wait.Blocked) == 0 && (kind == wire.AwaitsMail || isWatched)
	if len(missing) > 0 {
		wait.Host, wait.Reason = s.layout.Host(missing[0]), s.name(missing)
	} else {
		wait.Reason = s.data()
	}
	if s.stopped != nil {
		wait.Reason += "; stopped: " + wire.RankList(s.ids(s.stopped))
	}
	if len(s.Silent) > 0 {
		wait.Reason += "; no answer from the daemon of " + s.name(s.Silent)
	}
	return append(waits, wait.worded())
}

func (w Wait) worded() Wait {
	w.Text = fmt.Sprintf("%s waited %v in %s for %s", wire.RankList(w.Waiting), w.For.Round(100*time.Millisecond), w.Where, w.Reason)
	return w
}

// data says where the data is that ranks wait for, when none of them is missing.
func (s *Survey) data() string {
	var fullest link
	for _, l := range s.links {
		if l.Opening {
			return fmt.Sprintf("a connection from %s to %s", l.from, l.to)
		}
		if l.Undelivered > fullest.Undelivered {
			fullest = l
		}
	}
	if fullest.Undelivered > 0 {
		return fmt.Sprintf("the link from %s to %s, which has yet to deliver %d bytes", fullest.from, fullest.to, fullest.Undelivered)
	}
	return "data that no link holds, which is a fault if it lasts"
}

// Standstill returns a fault if ranks have long waited for something that nobody is going to send.
func (s *Survey) Standstill(limit time.Duration) *wire.Fault {
	if len(s.Silent) > 0 || s.stopped != nil || slices.ContainsFunc(s.links, func(l link) bool { return l.Opening || l.Quiet < limit }) {
		return nil
	}
	if s.where(func(r *wire.RankReport) bool {
		return (r.Pending != nil || r.Mail != nil) && (r.Stalled < limit || lags(r) || r.Awaits&wire.AwaitsConnection != 0)
	}) != nil {
		return nil
	}
	for _, wait := range s.Waits() {
		if len(wait.Missing) == 0 && wait.Call != "Recover" && !wait.isBackends {
			return &wire.Fault{Cause: wire.Corrupt, Message: fmt.Sprintf("%s cannot finish for %s, although no rank is missing and no link has "+
				"moved anything for %v: some process has overwritten shared memory, or ringd has a bug", wait.Where, wire.RankList(wait.Waiting), limit)}
		}
	}
	return nil
}
