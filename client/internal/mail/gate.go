package mail

import (
	"math"

	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/wire"
)

// A transfer on a device stays behind a gate until its stream is ready, so that no packet ever waits for a stream and
// holds up the others. Later transfers that could match what it would match stay behind it.

// somebody stands in a route for any partner at all.
const somebody = math.MinInt

type route struct {
	kind    plan.Kind
	partner int
	tag     int64
}

type gate struct {
	queue.List[*Transfer]
	// routes has those of the transfers, each also with somebody.
	routes map[route]bool
	// passed counts the turns of Advance since the last look at the gate.
	passed int
}

func (g *gate) block(t *Transfer) {
	g.routes[route{t.Kind, t.Partner, t.Tag}], g.routes[route{t.Kind, somebody, t.Tag}] = true, true
}

func (g *gate) blocks(t *Transfer) bool {
	if t.Partner == AnySource {
		return g.routes[route{t.Kind, somebody, t.Tag}]
	}
	return g.routes[route{t.Kind, t.Partner, t.Tag}] || g.routes[route{t.Kind, AnySource, t.Tag}]
}

// openGate begins all transfers that need not wait any longer.
func (p *Post) openGate() (opened bool, fault *wire.Fault) {
	g := &p.gate
	g.passed = 0
	clear(g.routes)
	for t := range g.All {
		ready := !g.blocks(t)
		if ready && t.Ready != nil {
			var err error
			ready, err = t.Ready()
			if err != nil {
				return opened, p.failed(nil, t, err)
			}
		}
		if !ready {
			g.block(t)
			continue
		}
		g.Remove(&t.inLine)
		opened, fault = true, p.begin(t)
		if fault != nil {
			break
		}
	}
	return opened, fault
}
