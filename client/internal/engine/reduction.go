package engine

import (
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// reduction is an all-reduce or reduce in which each rank posts its whole chunk.
type reduction struct{ verdictOnly }

func (reduction) Begin(c *Call) {
	if c.postsInHold() {
		c.Window.RankBell.Ring(shm.Everyone)
	}
}

func (reduction) Contribute(s *Step) { s.In.Load(s.target(), s.at()) }

func (reduction) Sum(s *Step) (bool, *wire.Fault) { return s.sumSlice(nil, s.heldSlice()) }

func (reduction) Deliver(s *Step) {
	switch {
	case !s.getsResult():
	case !s.Out.IsHeld():
		s.deliverSum(0, s.Count)
	case !s.OneNode: // on one node, Sum has written the held slice
		s.deliverSum(s.slice(s.Local))
	}
}

func (s *Step) getsResult() bool { return s.Kind == plan.AllReduce || s.Root == s.Rank }

func (s *Step) deliverSum(start, end int) {
	carried := s.Plan.Carried.Size()
	s.Conclude(s.of(s.Out, start, end), s.Board()[start*carried:end*carried])
}

// heldSlice is this rank's slice of an elastic call's held result, on one node. The sum goes there, and not to the board.
func (s *Step) heldSlice() []byte {
	if !s.OneNode || !s.Out.IsHeld() {
		return nil
	}
	start, end := s.slice(s.Local)
	return s.of(s.Out, start, end).Bytes()
}

// slicedReduction is a Sliced one from host memory, in which a rank's own slice never passes through the window.
type slicedReduction struct{ verdictOnly }

func (slicedReduction) Begin(c *Call) {
	c.loan = shm.Loan{}
	if !c.OneNode || !c.paired() { // a group of two is faster if it posts
		c.loan = c.borrower.Heap.Locate(c.In)
	}
	reduction{}.Begin(c)
}

// postsInHold reports whether two paired ranks post straight into an elastic group's held result. Each must first see
// the other start the call, which shows that it is done with the result before.
func (c *Call) postsInHold() bool {
	return c.Out.IsHeld() && c.OneNode && c.paired() && c.Plan.Mode == plan.Sliced
}

func (slicedReduction) MayIssue(c *Call) bool {
	return c.Issued > 0 || !c.postsInHold() || c.othersStarted(c.Signature.Seq)
}

func (slicedReduction) Contribute(s *Step) {
	switch {
	case s.small:
	case s.loan.BufferBytes > 0:
		s.place = shm.Lent
		return
	case s.postsInHold():
		s.place = shm.InHold
	case s.paired() && s.Plan.Carried == s.Plan.DType:
		s.place = shm.OnBoard
	}
	for distance := 1; distance < len(s.sources); distance++ {
		to := s.Neighbour(distance)
		start, end := s.slice(to)
		s.of(s.In, start, end).Load(s.handOff(s.place, s.Local, to), 0)
	}
}

// handOff is where one local rank leaves the slice that another sums.
func (s *Step) handOff(place shm.Place, from, to int) []byte {
	start, end := s.slice(to)
	element := s.Plan.DType.Size()
	switch {
	case place == shm.OnBoard:
		return s.Board()[start*element : end*element]
	case place == shm.InHold && s.Out.IsHeld():
		return s.of(s.Out, start, end).Bytes()
	}
	return s.posting(from)[start*element : end*element]
}

func (slicedReduction) Sum(s *Step) (bool, *wire.Fault) {
	start, end := s.slice(s.Local)
	return s.sumSlice(s.of(s.In, start, end).Bytes(), s.heldSlice())
}

func (slicedReduction) Deliver(s *Step) {
	if !s.OneNode {
		reduction{}.Deliver(s)
	} else if start, end := s.slice(s.Local); s.getsResult() && !s.Out.IsHeld() {
		s.deliverSum(0, start)
		s.deliverSum(end, s.Count)
	}
}

// sumSlice adds this rank's slice of all local chunks, in rank order, onto the board or into sum. A rank that has
// kept its own slice passes it. On one node that rank's output then gets the result in the same pass.
func (s *Step) sumSlice(own, sum []byte) (bool, *wire.Fault) {
	start, end := s.slice(s.Local)
	if start == end {
		return true, nil
	}
	s.borrower.Trim()
	borrows, err := s.findSources(own)
	if err != nil {
		s.borrower.Release() // the other mappings may be all that is in the way
		borrows, err = s.findSources(own)
	}
	if shortage := process.ShortageOf(err); shortage != nil {
		return false, s.Layout.RanOut(s.Rank, "map another rank's shared buffer", shortage)
	} else if err != nil {
		return false, s.Layout.FoundCorrupt(s.Rank, "a shared buffer that it cannot read ("+err.Error()+")")
	}
	carried := s.Plan.Carried.Size()
	fold := kernel.Fold{In: s.Plan.DType, Out: s.Plan.Carried, Op: s.Plan.Op}
	if s.OneNode {
		fold.Divisor = s.Topology.Size()
	}
	var also []byte
	if sum == nil {
		sum = s.Board()[start*carried : end*carried]
		if s.OneNode && own != nil && s.getsResult() {
			also = s.of(s.Out, start, end).Bytes()
		}
	}
	if !borrows || !s.lenderWithdrew() {
		fold.Run(sum, also, s.sources)
	}
	s.sources[s.Local] = nil
	// A lender whose call has failed owns its buffer again, so the sum may be of anything. Its fault is on its way.
	return !borrows || !s.lenderWithdrew(), nil
}

// findSources finds this rank's slice of each local chunk, and reports whether any is in its owner's shared buffer.
func (s *Step) findSources(own []byte) (borrows bool, err error) {
	start, end := s.slice(s.Local)
	element := s.Plan.DType.Size()
	for local := range s.sources {
		if local == s.Local && own != nil {
			s.sources[local] = own
		} else if cell := s.cell(local, s.number); cell.Place != shm.Lent {
			s.sources[local] = s.handOff(cell.Place, local, s.Local)
		} else {
			chunk, err := s.borrower.Chunk(*cell.Loan(), s.Count*s.Plan.Pieces*element)
			if err != nil {
				return false, err
			}
			s.sources[local], borrows = chunk[start*element:end*element], true
		}
	}
	return borrows, nil
}

func (s *Step) lenderWithdrew() bool {
	shm.LoadFence()
	for local, rank := range s.Window.Ranks {
		if s.cell(local, s.number).Place == shm.Lent && rank.Withdrawn.Load() != 0 {
			return true
		}
	}
	return false
}
