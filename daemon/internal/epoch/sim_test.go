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
// A rank that was spared goes on, if a majority of the nodes and enough ranks were spared with it.
func TestRandomFaults(t *testing.T) {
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
		isSound := func(n *node) bool { return !n.killed && !n.cut }
		sound := slices.DeleteFunc(slices.Clone(c.nodes), func(n *node) bool { return !isSound(n) })
		spared := slices.DeleteFunc(slices.Clone(c.ranks), func(r *rank) bool { return struck[r.id] || !isSound(r.node) })
		for _, r := range spared {
			if 2*len(sound) > len(c.nodes) && len(spared) >= c.layout.MinRanks && !r.movedOn {
				t.Fatalf("seed %d: rank %d does not go on: %v", seed, r.id, r.excluded)
			}
		}
	}
}
