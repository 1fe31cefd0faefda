package epoch

import (
	"math/bits"
	"time"

	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

// standstillAfter is added to DeadAfter, so that a link which is to blame is named first.
const standstillAfter = 3 * time.Second

// stalls follows a stall. Of the nodes that have one, the lowest does this for all.
type stalls struct {
	surveying bool
	surveyAt  time.Duration
	// doublings lengthens the pause after surveys that few nodes answered.
	doublings int
	// warnAfter is the length of a stall at which the next warning is due.
	warnAfter time.Duration
	// followedUntil is until when the group counts as stalled because another node has said so.
	followedUntil time.Duration
	// stillSince is when the surveys began to show a standstill, or zero.
	stillSince time.Duration
	// hasFinishedCall is set once a local rank has finished a collective.
	hasFinishedCall bool
	// carriedAt is when the lanes were last seen to move.
	carried   uint64
	carriedAt time.Duration
}

func (m *Machine) surveyPeriod() time.Duration {
	return 400*time.Millisecond + time.Duration(len(m.Layout.Nodes))*2*time.Millisecond
}

// holdBack gives a lower node's survey time to arrive. If that is slow, others step in a few at a time, and not all at once.
func (m *Machine) holdBack() time.Duration {
	// The first call of a large job is slow, since it opens the links. Each survey would open as many again.
	const nodesPerStretch = 64
	steps := bits.Len(uint(m.self))
	if !m.hasFinishedCall {
		steps *= 1 + len(m.Layout.Nodes)/nodesPerStretch
	}
	return m.surveyPeriod() / 2 * time.Duration(steps)
}

// WarnInterval doubles the time between warnings, up to a few minutes.
func WarnInterval(waited time.Duration) time.Duration { return min(waited, 5*time.Minute) }

// observe notes a present rank's progress, and returns for how long it has waited without any.
func (m *Machine) observe(local int) (stalled time.Duration) {
	r, p := &m.members[local], m.Progress(local)
	// A rank whose calls have failed waits for nothing, until it recovers.
	failed := p.Finished >= m.state.Faults.Limit() && m.state.Faults.Ending() != nil
	waiting := r.recovering || ((p.Started > p.Finished || p.InMail) && !failed)
	if p.Moves != r.moves || !waiting || p.Stopped {
		r.moves, r.stalledSince = p.Moves, m.now
	}
	m.hasFinishedCall = m.hasFinishedCall || p.Finished > 0
	if p.Carried != m.carried {
		m.carried, m.carriedAt = p.Carried, m.now
	}
	if p.Naps != r.naps {
		r.naps, r.nappedAt = p.Naps, m.now
	}
	if p.Stopped != r.stopped {
		r.stopped, r.stoppedAt = p.Stopped, m.now
	}
	return m.now - r.stalledSince
}

// Complete adds to a present rank's report what only the passing of time shows.
func (m *Machine) Complete(local int, report *wire.RankReport) {
	const lately = 500 * time.Millisecond
	r := &m.members[local]
	report.Stalled = m.observe(local)
	report.Rank, report.Recovering, report.Inert = r.rank, r.recovering, m.now-max(r.nappedAt, r.stalledSince)
	if r.stopped {
		report.Stopped = max(m.now-r.stoppedAt, 1)
	}
	// What a rank says that it awaits is out of date, unless it has just been at work on a call.
	if r.naps == 0 || m.now-r.nappedAt >= lately {
		report.Awaits = 0
	}
}

func (m *Machine) longestStall() (longest time.Duration) {
	for local, r := range m.members {
		if r.present {
			longest = max(longest, m.observe(local))
		}
	}
	return longest
}

// InStall reports whether ranks wait in this group, here or on a node that has said so.
func (m *Machine) InStall() bool {
	return m.longestStall() >= diagnose.StallAfter || m.now < m.followedUntil
}

// followStalls surveys a stall, since ranks that disagree may never meet in the data path.
func (m *Machine) followStalls() {
	stalled := m.longestStall()
	if stalled < m.DeadAfter { // until a warning is due, a survey would only add to the load of slow links
		stalled = min(stalled, m.now-m.carriedAt)
	}
	if stalled < diagnose.StallAfter+m.holdBack() || m.surveying || m.now < m.surveyAt {
		return
	}
	m.surveying = true
	m.do(Survey{Within: m.surveyPeriod(), OfStall: true, Then: func(reports []wire.NodeReport) {
		m.surveying = false
		m.scheduleSurvey(len(reports))
		m.judgeStall(diagnose.New(m.Status(reports)))
	}})
}

// SurveyedBy hears that a node is following a stall.
func (m *Machine) SurveyedBy(node int) {
	m.followedUntil = m.now + 3*m.surveyPeriod()
	if node < m.self {
		m.surveyAt = m.now + 2*m.surveyPeriod() + m.holdBack()
	}
}

// scheduleSurvey waits longer each time that most nodes were too busy to answer, since asking only adds to that.
func (m *Machine) scheduleSurvey(answers int) {
	const mostDoublings = 3
	if 2*answers >= len(m.Layout.Nodes)-len(m.state.Dead) {
		m.doublings = 0
	} else {
		m.doublings = min(m.doublings+1, mostDoublings)
	}
	stretch := time.Duration(1) << m.doublings
	m.surveyAt = m.now + stretch*m.surveyPeriod() + (stretch-1)*m.holdBack()
}

func (m *Machine) judgeStall(survey *diagnose.Survey) {
	if m.ended {
		return
	}
	if mismatch, sides := survey.Mismatch(); mismatch != nil {
		m.raiseMismatch(*mismatch, sides, mismatch.From+1)
	}
	for _, frozen := range survey.Frozen(m.DeadAfter) {
		fault := m.Layout.Blame(frozen.Rank, wire.RankLost, "has been stopped for %v (pid %d)", m.DeadAfter, frozen.Pid)
		fault.From = frozen.Finished
		m.merge(State{Faults: wire.Faults{fault}, Left: []int{frozen.Rank}})
	}
	m.judgeStandstill(survey.Standstill(m.DeadAfter + standstillAfter))
	stalled := survey.LongestStall()
	if stalled < m.DeadAfter {
		m.warnAfter = 0
		return
	}
	m.failOrphans(survey)
	if stalled >= m.warnAfter && (m.state.Faults.Ending() == nil || m.recovering) {
		m.warnAfter = stalled + WarnInterval(stalled)
		const mostWarnings = 4
		warned := 0
		for _, wait := range survey.Waits() {
			if wait.For >= m.DeadAfter && !wait.Harmless && warned < mostWarnings && m.MayWarn() {
				m.diagnose(wait, func(found *wire.Diagnosis) { m.do(Warn{wire.Printable(wait.Text + diagnose.Summary(found))}) })
				warned++
			}
		}
	}
}

// judgeStandstill needs several surveys that agree. A single one may have come just as a late rank arrived, which looks
// the same.
func (m *Machine) judgeStandstill(fault *wire.Fault) {
	switch {
	case fault == nil || m.state.Faults.Ending() != nil:
		m.stillSince = 0
	case m.stillSince == 0 || m.now-m.stillSince > m.DeadAfter+standstillAfter:
		m.stillSince = m.now
	case m.now-m.stillSince >= standstillAfter:
		m.raise(*fault)
	}
}

// failOrphans ends a call that should have outlived a fault, but has lost something that it needs to a second one.
func (m *Machine) failOrphans(survey *diagnose.Survey) {
	if len(m.state.Faults) == 0 {
		return
	}
	for _, report := range survey.Ranks {
		if report.Recovering || report.Stalled < m.DeadAfter {
			continue
		}
		if mail := report.Mail; mail != nil && report.Awaits&wire.AwaitsMail != 0 && has(m.state.Left, int(mail.Root)) {
			m.raise(m.Layout.Blame(int(mail.Root), wire.RankLost, "left the group before its mail had arrived"))
		}
		if report.Pending != nil && report.Finished < m.state.Faults.Limit() {
			fault := m.state.Faults[0]
			fault.From, fault.Latent = min(fault.From, report.Finished), false
			m.raise(fault)
		}
	}
}
