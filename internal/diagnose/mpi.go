package diagnose

import (
	"fmt"
	"maps"
	"slices"

	"github.com/ringd/ringd/internal/wire"
)

// The ranks of an MPI program share one group, and each says in which call of which communicator it is held up.

// mpiWait returns the call that holds a running rank up, or nil.
func mpiWait(r *wire.RankReport) *wire.MPIWait {
	if r == nil || r.MPI == nil || r.Stopped > 0 {
		return nil
	}
	return r.MPI.Wait
}

// sharedMPIWaits sorts the ranks that MPI holds up into those that wait for the same thing, lowest ranks first.
func (s *Survey) sharedMPIWaits() [][]int {
	type key struct {
		communicator, number uint64
		call                 string
		to, from             int
	}
	shared := map[key][]int{}
	for i := range s.Ranks {
		if w := mpiWait(&s.Ranks[i]); w != nil {
			k := key{communicator: w.Communicator, number: w.Number}
			if w.Number == 0 {
				k.call, k.to, k.from = MPIName(w), w.To, w.From
			}
			shared[k] = append(shared[k], s.Ranks[i].Rank)
		}
	}
	return slices.SortedFunc(maps.Values(shared), func(a, b []int) int { return a[0] - b[0] })
}

// MPIName gives a call with its number or its tag, and its communicator.
func MPIName(w *wire.MPIWait) string {
	name, tag := w.Call.Name, w.ReceiveTag
	if w.From == wire.NoRank {
		tag = w.SendTag
	}
	if w.Number > 0 {
		name += fmt.Sprintf(" #%d", w.Number)
	} else if tag != wire.Any {
		name += fmt.Sprintf(" with tag %d", tag)
	}
	if w.Label != "" {
		name += " on " + w.Label
	}
	return name
}

func (s *Survey) addMPI(waits []Wait) []Wait {
	for _, waiting := range s.sharedMPIWaits() {
		w := mpiWait(s.of(waiting[0]))
		missing, isOpen := s.missingInMPI(w, waiting)
		waits = s.add(waits, MPIName(w), 0, waiting, missing)
		wait := &waits[len(waits)-1]
		wait.isBackends = true
		switch {
		case len(missing) == 0:
			wait.Reason = "MPI itself, since no rank is missing"
			if sides, _ := s.mpiSides(waiting); w.Number > 0 && len(sides) > 1 {
				mismatch, _ := s.blameSides(sides, 0, func(int) string { return w.Call.Name })
				wait.Reason += ", but there is an " + mismatch.Message
			}
		case isOpen:
			wait.Reason = "any of " + wait.Reason
		}
		*wait = wait.worded()
	}
	return waits
}

// missingInMPI lists those whom some ranks in one call wait for. isOpen says that any one of them may be enough.
func (s *Survey) missingInMPI(w *wire.MPIWait, waiting []int) (missing []int, isOpen bool) {
	members := wire.Ranks(w.Members, len(s.layout.Members))
	if w.Number > 0 {
		return slices.DeleteFunc(members, func(rank int) bool { return s.hasMade(rank, w) }), false
	}
	if w.From == wire.Any {
		// Several that wait for anybody may wait for each other.
		return slices.DeleteFunc(members, func(rank int) bool { return len(waiting) == 1 && rank == waiting[0] }), len(members) > 2
	}
	lacks := func(partner int, isMatched func(own int) bool) {
		isMet := !slices.ContainsFunc(waiting, func(own int) bool { return !isMatched(own) })
		if partner >= 0 && partner < len(s.layout.Members) && !isMet && !slices.Contains(missing, partner) {
			missing = append(missing, partner)
		}
	}
	lacks(w.To, func(own int) bool { return s.isTaking(own, w.To) })
	lacks(w.From, func(own int) bool { return s.isTaking(w.From, own) })
	return missing, false
}

// isTaking reports whether one rank is in a send, and another in a receive that matches it.
func (s *Survey) isTaking(sender, receiver int) bool {
	send, receive := mpiWait(s.of(sender)), mpiWait(s.of(receiver))
	return send != nil && receive != nil && send.Communicator == receive.Communicator && send.To == receiver &&
		(receive.From == sender || receive.From == wire.Any) && (receive.ReceiveTag == send.SendTag || receive.ReceiveTag == wire.Any)
}

// hasMade reports whether a running rank is in a collective, or past it. One that is busy with other calls does not say.
func (s *Survey) hasMade(rank int, collective *wire.MPIWait) bool {
	r := s.of(rank)
	if r == nil || r.MPI == nil || r.Stopped > 0 {
		return false
	}
	if w := r.MPI.Wait; w != nil && w.Communicator == collective.Communicator && w.Number >= collective.Number {
		return true
	}
	return slices.ContainsFunc(r.MPI.Made, func(made wire.MPICount) bool {
		return made.Communicator == collective.Communicator && made.Calls >= collective.Number
	})
}

// mpiSides sorts the ranks that are in collectives with the same number by their calls. It also counts the calls that differ in more than size.
func (s *Survey) mpiSides(waiting []int) (sides []side, essences int) {
	byCall, seen := map[wire.MPICall][]int{}, map[wire.MPICall]bool{}
	for _, rank := range waiting {
		call := mpiWait(s.of(rank)).Call
		byCall[call], seen[call.Essence()] = append(byCall[call], rank), true
	}
	for call, ranks := range byCall {
		sides = append(sides, side{MPICallAt(call, mpiWait(s.of(ranks[0])).Site), ranks})
	}
	return sides, len(seen)
}

// mpiMismatch finds ranks that are held up in different calls with the same number. Sizes alone are no fault, since MPI may yet finish the call.
func (s *Survey) mpiMismatch() (*wire.Fault, []int) {
	for _, waiting := range s.sharedMPIWaits() {
		if mpiWait(s.of(waiting[0])).Number == 0 || slices.ContainsFunc(waiting, func(rank int) bool { return mpiWait(s.of(rank)).IsUnsure }) {
			continue
		}
		if sides, essences := s.mpiSides(waiting); essences > 1 {
			return s.blameSides(sides, 0, func(largest int) string { return MPIName(mpiWait(s.of(largest))) })
		}
	}
	return nil, nil
}

// MPICallAt completes "rank 1 called".
func MPICallAt(call wire.MPICall, site string) string {
	if site == "" {
		return call.String()
	}
	return fmt.Sprintf("%v from %s", call, site)
}
