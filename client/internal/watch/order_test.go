package watch

import (
	"testing"

	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/data/plan"
)

func TestACallIsDueOnceItsBackendCanNoLongerRefuseIt(t *testing.T) {
	call := func(kind plan.Kind) notedCall { return notedCall{engine.Spec{Kind: kind}, refusalTicks} }
	for _, test := range []struct{ ticks, launchingUntil, want int }{
		{refusalTicks - 1, 0, 0},
		{refusalTicks, 0, 3},
		{launchTicks - 1, launchTicks, 1},
		{launchTicks, launchTicks, 3},
	} {
		o := Order{epoch: epoch{ticks: test.ticks, launchingUntil: test.launchingUntil,
			waiting: []notedCall{call(plan.Barrier), call(plan.Barrier), call(plan.Send)}}}
		if got := o.countDue(); got != test.want {
			t.Errorf("%+v: %d calls are due", test, got)
		}
	}
}
