package server

import (
	"math/bits"
	"time"

	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// stallAfter is when a wait becomes worth a survey. Ranks that disagree may never meet in the data path.
const stallAfter = 200 * time.Millisecond

// surveyor follows a stall. Of the nodes that have one, the lowest does this for all.
type surveyor struct {
	surveying bool
	surveyAt  time.Duration
	// doublings lengthens the pause after surveys that few nodes answered.
	doublings int
	// warnAfter is the length of a stall at which the next warning is due.
	warnAfter time.Duration
}

func (e *epoch) surveyPeriod() time.Duration {
	return 400*time.Millisecond + time.Duration(len(e.layout.Nodes))*2*time.Millisecond
}

// holdBack gives a lower node's survey time to arrive. If that is slow, others step in a few at a time, and not all at once.
func (e *epoch) holdBack() time.Duration {
	return e.surveyPeriod() / 2 * time.Duration(bits.Len(uint(e.node)))
}

// warnInterval doubles the time between warnings, up to a few minutes.
func warnInterval(waited time.Duration) time.Duration { return min(waited, 5*time.Minute) }

func (e *epoch) followRank(m *member) {
	shared := e.window.Ranks[m.local]
	started, finished := shared.Started.Load(), shared.Finished.Load()
	progress := started + finished + shared.Reduced.Load() + shared.Released.Load() + shared.Packets.Load()
	// A rank whose calls have failed waits for nothing, until it calls Recover.
	waiting := m.recovering || ((started > finished || shared.MailKind.Load() != 0) && !e.failedFor(finished))
	if progress != m.progress || !waiting || m.client.stopped.Load() {
		m.progress, m.stalledSince = progress, e.now
	}
}

func (e *epoch) failedFor(seq uint64) bool {
	return seq >= e.state.Faults.Limit() && e.state.Faults.Ending() != nil
}

func (e *epoch) followRanks() {
	var longest time.Duration
	for _, m := range e.members {
		if m.client != nil {
			e.followRank(m)
			longest = max(longest, e.now-m.stalledSince)
		}
	}
	if longest < stallAfter+e.holdBack() || e.surveying || e.now < e.surveyAt {
		return
	}
	e.surveying = true
	go func() {
		status := e.surveyFor(surveyOrder{Within: e.surveyPeriod(), Watcher: e.node + 1})
		survey := diagnose.New(status)
		e.locked(func() {
			e.surveying = false
			e.scheduleSurvey(len(status.Reports))
			e.judgeStall(survey)
		})
	}()
}

// scheduleSurvey waits longer each time that most nodes were too busy to answer, since asking only adds to that.
func (e *epoch) scheduleSurvey(answers int) {
	const mostDoublings = 3
	if 2*answers >= len(e.layout.Nodes)-len(e.state.Dead) {
		e.doublings = 0
	} else {
		e.doublings = min(e.doublings+1, mostDoublings)
	}
	stretch := time.Duration(1) << e.doublings
	e.surveyAt = e.now + stretch*e.surveyPeriod() + (stretch-1)*e.holdBack()
}

func (e *epoch) judgeStall(survey *diagnose.Survey) {
	if e.ctx.Err() != nil {
		return
	}
	if mismatch := survey.Mismatch(); mismatch != nil {
		e.raise(*mismatch)
	}
	for _, frozen := range survey.Frozen(e.settings.DeadAfter) {
		fault := e.layout.Blame(frozen.Rank, wire.RankLost, "has been stopped for %v (pid %d)", e.settings.DeadAfter, frozen.Pid)
		fault.From = frozen.Finished
		e.merge(state{Faults: wire.Faults{fault}, Left: []int{frozen.Rank}})
	}
	stalled := survey.LongestStall()
	if stalled < e.settings.DeadAfter {
		e.warnAfter = 0
		return
	}
	e.failOrphans(survey)
	if stalled >= e.warnAfter && (e.state.Faults.Ending() == nil || e.recovering) {
		e.warnAfter = stalled + warnInterval(stalled)
		const mostWarnings = 4
		warned := 0
		for _, wait := range survey.Waits() {
			if wait.For >= e.settings.DeadAfter && warned < mostWarnings {
				e.log.Warn(wait.Text)
				warned++
			}
		}
	}
}

// failOrphans ends a call that should have outlived a fault, but has lost something that it needs to a second one.
func (e *epoch) failOrphans(survey *diagnose.Survey) {
	if len(e.state.Faults) == 0 {
		return
	}
	for _, report := range survey.Ranks {
		if report.Pending != nil && !report.Recovering && report.Stalled >= e.settings.DeadAfter {
			fault := e.state.Faults[0]
			fault.From, fault.Latent = min(fault.From, report.Finished), false
			e.raise(fault)
		}
	}
}
