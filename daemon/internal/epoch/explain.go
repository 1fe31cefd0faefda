package epoch

import (
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/diagnose"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// gatherFor lets the other ranks reach a call, so that a mismatch can name the odd ones.
	gatherFor     = 100 * time.Millisecond
	explainWithin = 400 * time.Millisecond
	// mostSites is how many ranks a mismatch says the line of.
	mostSites = 4
)

// complaint is a fault as one rank saw it. witness is that rank's id, or -1.
type complaint struct {
	fault   wire.Fault
	witness int
}

// explain asks all nodes what their ranks are doing before it raises a fault, so as to name those involved.
func (m *Machine) explain(c complaint) {
	stopsAsMuch := func(earlier complaint) bool { return earlier.fault.From <= c.fault.From }
	if m.ended || !m.state.Faults.Adds(&c.fault) || slices.ContainsFunc(m.unexplained, stopsAsMuch) {
		return
	}
	m.unexplained = append(m.unexplained, c)
	survey := func() { m.do(Survey{Within: explainWithin, Then: m.explained}) }
	switch {
	case len(m.unexplained) > 1:
	case c.fault.Cause == wire.Mismatch:
		m.do(After{gatherFor, survey})
	default:
		survey()
	}
}

func (m *Machine) explained(reports []wire.NodeReport) {
	if m.ended {
		return
	}
	survey, complaints := diagnose.New(m.Status(reports)), m.unexplained
	m.unexplained = nil
	for _, c := range complaints {
		mismatch, sides := survey.Mismatch()
		switch {
		case mismatch != nil:
			call := mismatch.From + 1
			mismatch.From = min(mismatch.From, c.fault.From)
			m.raiseMismatch(*mismatch, sides, call)
		case c.fault.Cause == wire.Timeout:
			m.raiseTimeout(c.fault, survey.Waits(), c.witness)
		default:
			m.raiseMismatch(c.fault, c.fault.Ranks, 0)
		}
	}
}

// raiseMismatch first asks a rank of each side where its program is. Those that have noticed wait for the fault meanwhile.
func (m *Machine) raiseMismatch(fault wire.Fault, sides []int, call uint64) {
	if !m.state.Faults.Adds(&fault) {
		return
	}
	sides = sides[max(len(sides)-mostSites, 0):]
	m.do(Inquire{sides, call, func(answers []wire.Whereabouts) {
		hint := ""
		for i, where := range answers {
			switch {
			case where.Site == "":
			case where.Moved:
				fault.Message += fmt.Sprintf("; rank %d is now at %s", sides[i], where.Site)
				if call > 0 {
					hint = "; RINGD_CALL_SITES=1 adds where an asynchronous call was made"
				}
			default:
				fault.Message += fmt.Sprintf("; rank %d called from %s", sides[i], where.Site)
			}
		}
		fault.Message += hint
		m.raise(fault)
	}})
}

// raiseTimeout blames the ranks at the end of the witness's wait, in whichever group they are.
func (m *Machine) raiseTimeout(fault wire.Fault, waits []diagnose.Wait, witness int) {
	index := slices.IndexFunc(waits, func(w diagnose.Wait) bool { return slices.Contains(w.Blocked, witness) })
	if index < 0 {
		index = slices.IndexFunc(waits, func(w diagnose.Wait) bool { return slices.Contains(w.Waiting, witness) })
	}
	if index < 0 {
		m.raise(fault)
		return
	}
	m.blameLate(fault, waits[index])
}

// explainWatchdog names the late ranks, when NCCL's watchdog has ended a rank that waited for them without saying
// for whom. The late ranks' own nodes do this, since the other nodes may have no rank left.
func (m *Machine) explainWatchdog(departure wire.Fault) {
	isLate := false
	for local, r := range m.members {
		isLate = isLate || (departure.Latent && departure.AbortedAfter > 0 && r.present && !m.Progress(local).InBackend)
	}
	if !isLate {
		return
	}
	m.do(Survey{Within: explainWithin, Then: func(reports []wire.NodeReport) {
		if wait := diagnose.New(m.Status(reports)).Behind(departure.From); len(wait.Missing) > 0 {
			message := fmt.Sprintf("%s, %v into call #%d", departure.Message, departure.AbortedAfter.Round(time.Second), departure.From+1)
			m.blameLate(wire.Fault{Cause: wire.Timeout, From: departure.From, Message: message}, wait)
		}
	}})
}

func (m *Machine) blameLate(fault wire.Fault, wait diagnose.Wait) {
	fault.Ranks, fault.Host = wait.Missing, wait.Host
	fault.Message += ", waiting for " + wait.Reason
	m.diagnose(wait, func(found *wire.Diagnosis) {
		fault.Message += diagnose.Summary(found)
		if len(found.Culprits)+len(found.Data) > 0 {
			fault.Ranks, fault.Host = nil, ""
		}
		for _, culprit := range found.Culprits {
			fault.Ranks, fault.Host = append(fault.Ranks, culprit.Rank), found.Culprits[0].Host
		}
		m.raise(fault)
	})
}

func (m *Machine) diagnose(wait diagnose.Wait, then func(*wire.Diagnosis)) {
	if len(wait.Missing) == 0 {
		then(new(wire.Diagnosis))
	} else {
		m.do(Diagnose{wait.Missing, then})
	}
}

// Status puts a survey's reports together with what this node knows.
func (m *Machine) Status(reports []wire.NodeReport) *wire.GroupStatus {
	status := &wire.GroupStatus{Layout: *m.Layout, Label: m.Label, Role: m.Role, Faults: m.state.Faults, Left: m.state.Left, Reports: reports}
	if m.faultedAt > 0 {
		status.Ended = m.now - m.faultedAt
	}
	return status
}
