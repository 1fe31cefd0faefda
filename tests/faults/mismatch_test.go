package faults

import (
	"testing"
	"time"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/internal/testjob"
)

func with(call puppet.Call, change func(*puppet.Call)) puppet.Call {
	change(&call)
	return call
}

func TestMismatchNamesTheOddRank(t *testing.T) {
	broadcast := puppet.Call{Kind: plan.Broadcast, Count: 100_000}
	cases := []struct {
		usual, odd         puppet.Call
		saysUsual, saysOdd string
	}{
		{small, with(small, func(c *puppet.Call) { c.Count = 600 }), "300 float32", "600 float32"},
		{small, with(small, func(c *puppet.Call) { c.Count = 0 }), "300 float32", " 0 float32"},
		{small, large, "300 float32", "1048576 float32"},
		{large, small, "1048576 float32", "300 float32"},
		{large, with(large, func(c *puppet.Call) { c.Count++; c.Shared = true }), "1048576 float32", "1048577 float32"},
		{large, with(large, func(c *puppet.Call) { c.Integers = true }), "float32", " int32"},
		{small, with(small, func(c *puppet.Call) { c.Op = client.Max }), "(sum)", "(max)"},
		{broadcast, with(broadcast, func(c *puppet.Call) { c.Root = 3 }), "root 0", "root 3"},
		{broadcast, puppet.Call{Kind: plan.Barrier}, "broadcast", "barrier"},
		{puppet.Call{Kind: plan.AllGather, Count: 50_000}, large, "all-gather", "all-reduce"},
		{puppet.Call{Kind: plan.Gather, Count: 10}, puppet.Call{Kind: plan.Scatter, Count: 10}, "gather", "scatter"},
		{with(large, func(c *puppet.Call) { c.Kind = plan.Reduce }), large, "called reduce", "all-reduce"},
	}
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout)
		for i, each := range cases {
			odd := i % len(c.Ranks)
			batch := c.Ranks.Without(odd).Start("Call", calling(each.usual))
			if i%3 == 0 {
				time.Sleep(3 * settle)
			}
			want := fault{cause: client.Mismatch, ranks: []int{odd}, host: c.Host(odd), says: []string{each.saysUsual, each.saysOdd},
				since: time.Now(), within: promptly, untouched: true}
			want.check(t, append(batch, c.Ranks[odd].Start("Call", calling(each.odd))))
			want.within = 0
			want.check(t, c.Ranks.Start("Call", calling(small)))
			recovers(t, c.Ranks)
		}
	})
}

func TestMismatchOfAPair(t *testing.T) {
	eachLayout(t, func(t *testing.T, layout []int) {
		c := testjob.Launch(t, layout)
		for _, receive := range []puppet.Call{{Count: 7}, {Count: 100_000, Integers: true}, {Count: 100_001}} {
			receive.Kind, receive.Root = plan.Receive, 1
			want := fault{cause: client.Mismatch, ranks: []int{1, 3}, says: []string{"sent 100000 float32", "expected"},
				since: time.Now(), within: promptly, untouched: true}
			want.check(t, append(c.Ranks.Only(0, 2).Start("Call", calling(small)), c.Ranks[3].Start("Call", calling(receive)),
				c.Ranks[1].Start("Call", calling(puppet.Call{Kind: plan.Send, Count: 100_000, Root: 3}))))
			recovers(t, c.Ranks)
		}

		uneven := puppet.Call{Kind: plan.AllToAll, Count: 1000, Uneven: true, Root: 3}
		want := fault{cause: client.Mismatch, ranks: []int{1, 3}, says: []string{"all-to-all", "sent 1005 float32", "expected 1000"},
			since: time.Now(), within: promptly, untouched: true}
		want.check(t, append(c.Ranks.Without(1).Start("Call", calling(uneven)),
			c.Ranks[1].Start("Call", calling(with(uneven, func(c *puppet.Call) { c.Extra = 5 })))))
		recovers(t, c.Ranks)
	})
}
