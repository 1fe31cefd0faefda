package diagnose

import (
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// Wait is some ranks waiting for others. Ranks are given by their ids.
type Wait struct {
	Call             string
	Waiting, Missing []int
	// Host is where the first missing rank runs.
	Host string
	For  time.Duration
	// Reason completes "waiting for ...", and Text is the whole sentence.
	Reason, Text string
}

// Waits lists the collective that ranks are waiting in, then Recover, then each send and receive.
func (s *Survey) Waits() (waits []Wait) {
	var newest *plan.Signature
	for _, report := range s.Ranks {
		if report.Pending != nil && !report.Recovering && (newest == nil || report.Pending.Seq > newest.Seq) {
			newest = report.Pending
		}
	}
	if newest != nil {
		inCall := func(r *wire.RankReport) bool {
			return r.Pending != nil && r.Pending.Seq == newest.Seq && !r.Recovering && r.Stopped == 0
		}
		missing := s.where(func(r *wire.RankReport) bool { return r.Finished <= newest.Seq && !inCall(r) })
		waits = s.add(waits, newest.Name(), inCall, append(missing, s.Silent...))
	}
	missing := s.where(func(r *wire.RankReport) bool { return !r.Recovering })
	waits = s.add(waits, "Recover", func(r *wire.RankReport) bool { return r.Recovering }, append(missing, s.Silent...))
	for _, report := range s.Ranks {
		if mail := report.Mail; mail != nil && !report.Recovering {
			var peer []int
			if mail.Root >= 0 && int(mail.Root) < len(s.layout.Members) {
				peer = []int{int(mail.Root)}
			}
			call := fmt.Sprintf("a %v with tag %d", mail.Kind, report.MailTag)
			waits = s.add(waits, call, func(r *wire.RankReport) bool { return r.Rank == report.Rank }, peer)
		}
	}
	return waits
}

func (s *Survey) add(waits []Wait, call string, waiting func(*wire.RankReport) bool, missing []int) []Wait {
	waiters := s.where(waiting)
	if len(waiters) == 0 {
		return waits
	}
	slices.Sort(missing)
	wait := Wait{Call: call, Waiting: s.ids(waiters), Missing: s.ids(missing), Reason: "data; no rank is missing"}
	for i := range s.Ranks {
		if waiting(&s.Ranks[i]) {
			wait.For = max(wait.For, s.Ranks[i].Stalled)
		}
	}
	if len(missing) > 0 {
		wait.Host, wait.Reason = s.layout.Host(missing[0]), s.name(missing)
	}
	if stopped := s.where(func(r *wire.RankReport) bool { return r.Stopped > 0 }); stopped != nil {
		wait.Reason += "; stopped: " + wire.RankList(s.ids(stopped))
	}
	if len(s.Silent) > 0 {
		wait.Reason += "; no answer from the daemon of " + s.name(s.Silent)
	}
	wait.Text = fmt.Sprintf("%s waited %v in %s for %s", wire.RankList(wait.Waiting), wait.For.Round(100*time.Millisecond), call, wait.Reason)
	return append(waits, wait)
}
