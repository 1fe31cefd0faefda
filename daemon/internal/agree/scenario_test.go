package agree

import (
	"slices"
	"testing"

	"github.com/ringd/ringd/internal/wire"
)

func TestWithoutFaultsItTakesFourHopsAndNoTick(t *testing.T) {
	for _, nodes := range []int{1, 2, 3, 8, MaxNodes} {
		c := newCluster(t, nodes)
		c.ready(upTo(nodes)...)
		for range 4 {
			c.hop()
		}
		c.expect(survivors(upTo(nodes)...), upTo(nodes)...)
		c.deliver()
		c.wait(50)
		if c.sent > 5*(nodes-1) {
			t.Errorf("%d nodes sent %d messages", nodes, c.sent)
		}
	}
}

func TestAHealthyEpochIsSilent(t *testing.T) {
	c := newCluster(t, 3)
	c.wait(50)
	if c.sent != 0 {
		t.Errorf("%d messages were sent", c.sent)
	}
}

func TestTheFirstNodeMayDie(t *testing.T) {
	c := newCluster(t, 3)
	c.ready(1, 2)
	c.kill(0)
	c.deliver()
	c.expect(survivors(1, 2), 1, 2)
}

func TestSlowIsNotDead(t *testing.T) {
	c := newCluster(t, 4)
	c.ready(1, 2)
	c.wait(1000)
	c.expectUndecided(0, 1, 2, 3)
	c.expectNodes("the leader waits for", c.machines[0].filter(c.machines[0].isAwaited), 0, 3)
	c.ready(0, 3)
	c.deliver()
	c.expect(survivors(0, 1, 2, 3), 0, 1, 2, 3)
}

func TestTheNewerReportWinsEvenIfItArrivesFirst(t *testing.T) {
	c := newCluster(t, 2)
	c.report(1, Report{Ranks: []int{1, 2}})
	older := c.machines[1].Outbox()[0].Message
	c.ready(1)
	c.deliver()
	if err := c.machines[0].Step(1, older); err != nil {
		t.Fatal(err)
	}
	c.ready(0)
	c.deliver()
	c.expect(survivors(0, 1), 0, 1)
}

func TestACallFinishesOnlyIfEverySurvivorHoldsIt(t *testing.T) {
	c := newCluster(t, 3)
	c.report(0, Report{Ranks: []int{0}, Held: 8})
	c.report(1, Report{Ranks: []int{1}, Held: 7})
	c.report(2, Report{Held: 6})
	c.deliver()
	want := survivors(0, 1)
	want.Committed = 7
	c.expect(want, 0, 1, 2)
	if next := (wire.Layout{Committed: want.Committed}); !next.Finishes(6) || next.Finishes(7) {
		t.Error("of 7 committed calls, call 6 must finish and call 7 must be repeated")
	}
}

func TestEachFreeRankIsAdmittedOnce(t *testing.T) {
	c := newCluster(t, 2)
	c.report(1, Report{Ranks: []int{1}, Applicants: []Applicant{{Rank: 5, Ticket: 1}, {Rank: 3, Ticket: 2}}})
	c.report(0, Report{Ranks: []int{0}, Applicants: []Applicant{{Rank: 5, Ticket: 3}, {Rank: 1, Ticket: 4}}})
	c.deliver()
	want := survivors(0, 1)
	want.Admitted = []Applicant{{Rank: 3, Ticket: 2}, {Rank: 5, Ticket: 3}}
	c.expect(want, 0, 1)
}

func TestTwoNodesOutliveTheFirstTrainerButNotTheFirstNode(t *testing.T) {
	c := newCluster(t, 2)
	c.ready(1)
	if !c.machines[0].Resign() {
		t.Fatal("a node that never voted could not resign")
	}
	c.deliver()
	c.expect(survivors(1), 1)

	c = newCluster(t, 2)
	c.ready(1)
	c.kill(0)
	c.wait(50)
	c.expectUndecided(1)
	if !c.machines[1].NoQuorum() {
		t.Error("the second node thinks that it has a quorum")
	}
}

func TestANodeThatHasVotedStaysAVoter(t *testing.T) {
	c := newCluster(t, 3)
	c.ready(1, 2)
	c.kill(0)
	c.hop() // the report
	c.hop() // the request for a promise
	if c.machines[2].Resign() {
		t.Fatal("a node resigned after its promise")
	}
	c.deliver()
	c.expect(survivors(1), 1, 2)
}

func TestADecisionOutlivesTheLeaderThatToldNobody(t *testing.T) {
	c := newCluster(t, 3)
	c.lost = func(from int, e Envelope) bool { return from == 0 && (e.To == 1 || e.Message.Kind == kindDecided) }
	c.ready(0, 1, 2)
	c.deliver()
	c.expect(survivors(0, 1, 2), 0)
	c.expectUndecided(1, 2)
	c.kill(0)
	c.deliver()
	c.expect(survivors(0, 1, 2), 1, 2)
}

func TestAWronglySuspectedNodeLearnsThatItIsOut(t *testing.T) {
	c := newCluster(t, 3)
	c.kill(2)
	c.ready(0, 1)
	c.deliver()
	c.expectUndecided(2)
	c.dead = nil
	c.ready(2)
	c.deliver()
	c.expect(survivors(0, 1), 0, 1, 2)
}

// A node suspects only those that it watches, and nobody exits. Three rounds of timeouts are enough.
func TestOneSideOfEveryPartitionGoesOnAndTheOtherKnows(t *testing.T) {
	const nodes = 8
	for split := range 1 << (nodes - 1) {
		side := func(node int) int { return split << 1 >> node & 1 }
		var sides [2][]int
		for node := range nodes {
			sides[side(node)] = append(sides[side(node)], node)
		}
		winners, losers := sides[0], sides[1]
		if len(losers) > len(winners) {
			winners, losers = losers, winners
		}
		c := newCluster(t, nodes)
		c.lost = func(from int, e Envelope) bool { return side(from) != side(e.To) }
		c.ready(upTo(nodes)...)
		for range 3 {
			for node, machine := range c.machines {
				for _, watched := range machine.Watch() {
					if side(watched) != side(node) {
						machine.Suspect(watched)
					}
				}
			}
			c.wait(maxResendTicks)
		}
		c.expect(survivors(winners...), winners...)
		c.expectUndecided(losers...)
		if slices.ContainsFunc(losers, func(node int) bool { return !c.machines[node].NoQuorum() }) {
			t.Fatalf("not all of %v know that they are a minority", losers)
		}
	}
}

func TestAMinorityLeavesNoProposalBehind(t *testing.T) {
	c := newCluster(t, 3)
	c.machines[0].Suspect(1)
	c.machines[0].Suspect(2)
	c.ready(0, 1, 2)
	c.machines[0].Trust(1)
	c.machines[0].Trust(2)
	c.wait(maxResendTicks)
	c.expect(survivors(0, 1, 2), 0, 1, 2)
}

func TestWhoWatchesWhom(t *testing.T) {
	c := newCluster(t, 5)
	c.expectNodes("the leader watches", c.machines[0].Watch(), 1, 2, 3, 4)
	follower := c.machines[4]
	c.expectNodes("a follower watches", follower.Watch(), 0)
	follower.Suspect(0)
	c.expectNodes("after one lost leader it watches", follower.Watch(), 1)
	follower.Suspect(1)
	c.expectNodes("after two it watches", follower.Watch(), 0, 1, 2, 3)
}

// Nodes 0 and 1 cannot hear each other, and both need the vote of node 2.
func TestDuellingLeadersSettle(t *testing.T) {
	for ticksPerHop := 1; ticksPerHop <= 10; ticksPerHop++ {
		for headStart := range 8 {
			c := newCluster(t, 3)
			c.lost = func(from int, e Envelope) bool { return from+e.To == 1 }
			c.machines[0].Suspect(1)
			c.machines[1].Suspect(0)
			c.ready(2)
			c.machines[2].Suspect(0)
			c.deliver() // Now both have its report.
			c.ready(1)
			for hop := range 100 {
				if hop == headStart {
					c.ready(0)
				}
				for range ticksPerHop {
					c.tick()
				}
				c.hop()
			}
			decision, _ := c.machines[2].Decided()
			c.expect(decision, 0, 1, 2)
		}
	}
}
