package epoch

import (
	"cmp"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

// Whatever strikes, no rank is left waiting, none is blamed for nothing, and all who go on have one member list.
func TestRandomFaults(t *testing.T) {
	wentOn := 0
	const seeds = 400
	for seed := range uint64(seeds) {
		chance := rand.New(rand.NewPCG(seed, 1))
		placement := make([]int, 1+chance.IntN(9))
		for i := range placement {
			placement[i] = 1 + chance.IntN(3)
		}
		c := newCluster(t, seed, chance.IntN(3), placement...)
		c.recovers = true
		c.allEnter()
		struck, anyCut := map[int]bool{}, false
		for range 1 + chance.IntN(3) {
			r := c.ranks[chance.IntN(len(c.ranks))]
			struck[r.id] = true
			switch chance.IntN(6) {
			case 0:
				r.die()
			case 1:
				r.stop()
			case 2:
				r.complain(wire.Aborted, 0)
			case 3:
				r.tell(func() { r.LinkFailed(r.local, chance.IntN(len(c.nodes)), wire.LinkFault{How: "reset"}, "") })
			case 4:
				r.killed = true
			case 5:
				r.cutOff()
				anyCut = true
			}
			c.run(time.Duration(chance.ExpFloat64() * float64(5*time.Millisecond)))
		}
		c.run(6 * deadAfter)

		var next *wire.Layout
		for _, r := range c.ranks {
			if r.killed || r.progress.Stopped {
				continue
			}
			// A cut that leaves all nodes on one side is none.
			uncut := !slices.ContainsFunc(c.nodes, func(n *node) bool { return !n.cut })
			if r.isPresent() && (!uncut || len(r.view.Faults) > 0) {
				t.Fatalf("seed %d: rank %d still waits, with %+v", seed, r.id, r.view)
			}
			for _, fault := range r.view.Faults {
				for _, id := range fault.Ranks {
					if !struck[id] && !c.ranks[id].killed && (!anyCut || fault.Cause != wire.NodeLost) {
						t.Fatalf("seed %d: rank %d is blamed: %v", seed, id, fault.Message)
					}
				}
			}
			next = cmp.Or(next, r.next)
			if r.next != nil && !reflect.DeepEqual(next, r.next) {
				t.Fatalf("seed %d: two next epochs: %+v and %+v", seed, next, r.next)
			}
			if r.movedOn && r.excluded != nil {
				t.Fatalf("seed %d: rank %d goes on, and is excluded", seed, r.id)
			}
		}
		if next != nil {
			wentOn++
		}
	}
	if wentOn < seeds/2 {
		t.Errorf("only %d of %d groups went on", wentOn, seeds)
	}
}
