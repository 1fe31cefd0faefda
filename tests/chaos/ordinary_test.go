package chaos

import (
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/internal/testjob"
)

// ordinary strikes one job until a single rank is left.
func (s *storm) ordinary() {
	s.launch()
	ranks := s.Ranks
	for len(ranks) > 1 && s.left > 0 {
		victim := ranks[s.random.IntN(len(ranks))]
		weights := map[string]int{"abort": 6, "cancel": 4, "deadline": 3, "mismatch": 5, "kill trainer": 4, "close": 1, "freeze trainer": 1}
		if s.hosts(ranks) > 1 {
			weights["reset links"], weights["drop flows"], weights["drop large packets"] = 5, 1, 1
			weights["exhaust trainer"], weights["exhaust daemon"] = 2, 2
		}
		if s.mayLoseNode(ranks, victim) {
			weights["kill daemon"], weights["freeze daemon"] = 2, 1
		}
		kind := s.choose(weights)
		s.note("%s: rank %d of %v", kind, victim.ID, ranks.IDs())
		ranks = s.strikeOrdinary(kind, ranks, victim)
		s.survived("ordinary: " + kind)
	}
	s.checkLeaks(ranks, false)
	s.Ranks.Start("Exit", puppet.Order{})
}

// strikeOrdinary returns the ranks that are left, which have recovered.
func (s *storm) strikeOrdinary(kind string, ranks testjob.Ranks, victim *testjob.Rank) testjob.Ranks {
	// A subgroup that the fault does not concern runs beside the group, and must notice nothing.
	var beside testjob.Batch
	bystanders := ranks.Without(s.Node(victim.ID)...)
	if len(bystanders) > 1 && !strikesSockets(kind) && s.random.IntN(3) == 0 {
		order := puppet.Order{Group: "beside", Seed: s.random.Uint64(), Count: 20}
		for _, rank := range bystanders {
			order.Ranks = append(order.Ranks, slices.Index(ranks, rank))
		}
		slices.Reverse(order.Ranks)
		bystanders.Must("Subgroup", order)
		beside = bystanders.Start("Work", order)
	}

	cause, blamed, lost, batch := s.inject(kind, ranks, victim)
	for i, report := range batch.Wait() {
		// A rank that has timed out may find that it was waiting for anybody, or for nobody.
		if report.Cause != cause || cause != client.Timeout && !slices.Equal(report.Ranks, blamed) || cause == client.Mismatch && report.Touched {
			s.Fatalf("rank %d got %v; want %s, blaming %v", batch[i].Rank.ID, report, cause, blamed)
		}
	}
	s.mend()
	if beside != nil {
		beside.Must()
		bystanders.Must("Close", puppet.Order{Group: "beside"})
	}
	left := ranks.Without(lost...)
	for _, report := range left.Must("Recover", puppet.Order{}) {
		if !slices.Equal(report.Members, left.IDs()) {
			s.Fatalf("after Recover the members are %v, not %v", report.Members, left.IDs())
		}
	}
	if kind == "freeze trainer" || kind == "freeze daemon" {
		s.Signal(syscall.SIGCONT, victim.Process, victim.Daemon)
	}
	left.Must("Work", puppet.Order{Seed: s.random.Uint64(), Count: 3})
	for _, rank := range ranks.Only(lost...) {
		rank.Start("Exit", puppet.Order{})
	}
	return left
}

// strikesSockets reports whether a kind of fault is of the network, or needs the ranks to open new links.
func strikesSockets(kind string) bool {
	return kind == "reset links" || strings.HasPrefix(kind, "drop") || strings.HasPrefix(kind, "exhaust")
}

// inject returns what the ranks of the batch must be told.
func (s *storm) inject(kind string, ranks testjob.Ranks, victim *testjob.Rank) (cause client.Cause, blamed, lost []int, batch testjob.Batch) {
	work, alone := puppet.Order{Seed: s.random.Uint64()}, []int{victim.ID}
	odd := work
	s.mend = func() {}
	switch kind {
	case "exhaust trainer", "exhaust daemon":
		ranks.Must("Recover", puppet.Order{}) // a new epoch has no links yet
		cause, starved := client.Exhausted, victim.Process
		blamed = alone
		if kind == "exhaust daemon" {
			blamed, starved = nil, victim.Daemon
		}
		s.mend = s.Limit(starved, unix.RLIMIT_NOFILE, 3)
		return cause, blamed, nil, ranks.Start("Work", work)
	case "drop flows", "drop large packets":
		ranks.Must("Call", puppet.Order{Call: puppet.Call{Kind: plan.AllToAll, Count: 10}})
	case "cancel", "deadline":
		odd.Within, odd.Cancel = time.Duration(1+s.random.IntN(20))*time.Millisecond, kind == "cancel"
	case "mismatch":
		work.Count = 1 + s.random.IntN(5)
		ranks.Must("Work", work)
		work.Call = puppet.Call{Kind: plan.AllReduce, Op: client.Sum, Count: s.random.IntN(1 << s.random.IntN(19))}
		odd.Call = work.Call
		odd.Call.Count += 1 + s.random.IntN(1<<s.random.IntN(19))
		batch = append(ranks.Without(victim.ID).Start("Call", work), victim.Start("Call", odd))
		// With two ranks, or with some slow to arrive, either side may be the smaller one.
		return client.Mismatch, batch[0].Wait().Ranks, nil, batch
	}
	batch = append(ranks.Without(victim.ID).Start("Work", work), victim.Start("Work", odd))
	s.pause()
	node := ranks.Only(s.Node(victim.ID)...).IDs()
	switch kind {
	case "abort":
		victim.Do("Abort", puppet.Order{})
		return client.Aborted, alone, nil, batch
	case "cancel":
		return client.Canceled, alone, nil, batch
	case "deadline":
		return client.Timeout, nil, nil, batch
	case "reset links":
		// The links may not be open yet. The pauses grow, because a node whose every probe is reset too is lost.
		for pause := 50 * time.Millisecond; !slices.ContainsFunc(batch, (*testjob.Pending).Done); pause *= 2 {
			victim.ResetLinks()
			time.Sleep(pause)
		}
		return client.LinkBroken, nil, nil, batch
	case "drop flows", "drop large packets":
		victim.Sabotage("DropPackets", map[string]int{"drop large packets": 1000}[kind])
		s.mend = func() { victim.Sabotage("PassPackets", 0) }
		return client.LinkBroken, nil, nil, batch
	case "kill daemon":
		s.Signal(syscall.SIGKILL, victim.Daemon)
		return client.NodeLost, node, node, batch
	case "freeze daemon":
		s.Signal(syscall.SIGSTOP, victim.Daemon)
		return client.NodeLost, node, node, batch
	case "close":
		victim.Do("Close", puppet.Order{})
	case "kill trainer":
		s.Signal(syscall.SIGKILL, victim.Process)
	case "freeze trainer":
		s.Signal(syscall.SIGSTOP, victim.Process)
	}
	return client.RankLost, alone, alone, batch.Without(victim.ID)
}
