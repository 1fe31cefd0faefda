package chaos

import (
	"slices"
	"syscall"
	"time"

	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/internal/testjob"
)

// elastic strikes a job that trains throughout. Lost ranks come back, some at once and some later.
func (s *storm) elastic() {
	s.launch("RINGD_MIN_RANKS=1")
	train := puppet.Order{Seed: s.random.Uint64(), Pause: time.Duration(s.random.IntN(2)) * time.Millisecond}
	batch := s.Ranks.Start("Train", train)
	batch.AwaitStep()
	var missing []int
	for s.left > 0 {
		ranks := s.Ranks.Without(missing...)
		victim := ranks[s.random.IntN(len(ranks))]
		weights := map[string]int{"kill trainer": 12, "freeze trainer": 1}
		if len(ranks) > 2 {
			weights["kill two trainers"] = 5
		}
		if s.hosts(ranks) > 1 {
			weights["reset links"], weights["drop flows"] = 8, 1
		}
		if s.mayLoseNode(ranks, victim) {
			weights["kill daemon"], weights["kill node"], weights["freeze daemon"] = 3, 3, 1
		}
		kind := s.choose(weights)
		s.note("%s: rank %d of %v", kind, victim.ID, ranks.IDs())
		s.pause()
		lost := s.strikeElastic(kind, ranks, victim)
		leaving := batch.Without(ranks.Without(lost...).IDs()...)
		batch = batch.Without(lost...)
		batch.AwaitStep()
		if kind == "freeze trainer" || kind == "freeze daemon" || kind == "kill daemon" {
			s.dismiss(leaving, kind != "kill daemon")
		}
		missing = append(missing, lost...)
		if len(batch) == 1 || s.left == 1 || s.random.IntN(2) == 0 {
			s.note("restart %v", missing)
			for _, id := range missing {
				s.Spawn(id)
			}
			batch, missing = batch.Rejoin(s.Accept(len(missing)), train), nil
			batch.AwaitStep()
		}
		s.survived("elastic: " + kind)
	}
	batch.Halt()
	s.checkLeaks(s.Ranks, true)
}

// strikeElastic returns the ranks that are lost.
func (s *storm) strikeElastic(kind string, ranks testjob.Ranks, victim *testjob.Rank) []int {
	node := ranks.Only(s.Node(victim.ID)...)
	switch kind {
	case "reset links":
		victim.ResetLinks()
		return nil
	case "drop flows":
		victim.Sabotage("DropPackets", 0)
		return nil
	case "kill daemon":
		s.Signal(syscall.SIGKILL, victim.Daemon)
		return node.IDs()
	case "freeze daemon":
		s.Signal(syscall.SIGSTOP, victim.Daemon)
		return node.IDs()
	case "kill node":
		s.Signal(syscall.SIGKILL, append(node.Processes(), victim.Daemon)...)
		return node.IDs()
	case "freeze trainer":
		s.Signal(syscall.SIGSTOP, victim.Process)
	case "kill trainer":
		s.Signal(syscall.SIGKILL, victim.Process)
	case "kill two trainers":
		second := ranks.Without(victim.ID)[s.random.IntN(len(ranks)-1)]
		s.note("then rank %d", second.ID)
		s.Signal(syscall.SIGKILL, victim.Process)
		s.pause() // about as long as a recovery
		s.Signal(syscall.SIGKILL, second.Process)
		return slices.Sorted(slices.Values([]int{victim.ID, second.ID}))
	}
	return []int{victim.ID}
}

// dismiss checks that ranks which the others have left behind do not go on, and ends them.
func (s *storm) dismiss(leaving testjob.Batch, frozen bool) {
	if frozen {
		s.Signal(syscall.SIGCONT, leaving[0].Rank.Process, leaving[0].Rank.Daemon)
	}
	for _, pending := range leaving {
		if report := pending.Wait(); report.Cause == "" {
			s.Fatalf("rank %d was lost, and ended with %v", pending.Rank.ID, report)
		}
	}
	for _, pending := range leaving {
		s.Signal(syscall.SIGKILL, pending.Rank.Process)
	}
}
