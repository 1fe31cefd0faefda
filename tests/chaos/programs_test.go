package chaos

import (
	"fmt"
	"slices"

	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/internal/testjob"
)

// programs runs random legal programs. Each must finish, and where one rank hangs, any node must blame it alone.
func (s *storm) programs() {
	s.launch()
	order := puppet.Order{Groups: s.random.Uint64(), Count: 60}
	for index, members := range puppet.Subgroups(order.Groups, len(s.Ranks))[1:] {
		s.Ranks.Only(members...).Must("Subgroup", puppet.Order{Group: puppet.SubgroupName(index + 1), Ranks: members})
	}
	for range min(s.left, 5) {
		order.Seed = s.random.Uint64()
		victim, hanging := s.Ranks[s.random.IntN(len(s.Ranks))], order
		hanging.Hang = s.random.IntN(2) * (1 + s.random.IntN(order.Count))
		s.note("%+v, in which rank %d hangs", hanging, victim.ID)
		batch := append(s.Ranks.Without(victim.ID).Start("Program", order), victim.Start("Program", hanging))
		kind := "program: legal"
		if hanging.Hang > 0 {
			kind = "program: one rank hangs"
			s.wantCulprit(victim, s.Ranks[s.random.IntN(len(s.Ranks))])
			victim.Do("Resume", puppet.Order{})
		}
		batch.Must()
		s.survived(kind)
	}
	s.Ranks.Start("Exit", puppet.Order{})
}

// wantCulprit judges once all other ranks have come to rest, since until then those at work hold others up too.
func (s *storm) wantCulprit(victim, asked *testjob.Rank) {
	testjob.Eventually(s.T, func() string {
		status := asked.Status()
		var blamed []int
		for _, diagnosis := range status.Diagnoses {
			for _, culprit := range diagnosis.Culprits {
				blamed = append(blamed, culprit.Rank)
				if culprit.Deadlock > 0 {
					s.Fatalf("a legal program was called a deadlock: %+v", diagnosis)
				}
			}
		}
		if !slices.Equal(blamed, []int{victim.ID}) {
			return fmt.Sprintf("rank %d hangs, and the diagnosis is %+v", victim.ID, status.Diagnoses)
		}
		return ""
	})
}
