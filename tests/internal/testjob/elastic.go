package testjob

import (
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/tests/internal/puppet"
)

// AwaitStep waits until each rank of a batch of Train orders has taken a step with exactly these ranks. It returns
// when the last of them first did so.
func (b Batch) AwaitStep() (last time.Time) {
	t := b[0].Rank.job.t
	t.Helper()
	var ids []int
	for _, pending := range b {
		ids = append(ids, pending.Rank.ID)
	}
	slices.Sort(ids)
	for _, pending := range b {
		before := pending.Rank.Do("Progress", puppet.Order{})
		Eventually(t, func() string {
			for _, other := range b {
				if other.Done() {
					t.Fatalf("rank %d stopped training, while %v should go on: %v", other.Rank.ID, ids, other.Wait())
				}
			}
			now := pending.Rank.Do("Progress", puppet.Order{})
			if now.Steps == before.Steps || !slices.Equal(now.Contributors, ids) {
				return fmt.Sprintf("rank %d is at step %d with %v, not with %v", pending.Rank.ID, now.Steps, now.Contributors, ids)
			}
			if now.At.After(last) {
				last = now.At
			}
			return ""
		})
	}
	return last
}

// Halt ends a batch of Train orders, and checks that all ranks have had the same history.
func (b Batch) Halt() {
	t := b[0].Rank.job.t
	t.Helper()
	b[0].Rank.Do("Halt", puppet.Order{})
	reports := b.Must()
	for i, report := range reports {
		if report.Steps == 0 || report.Steps != reports[0].Steps || report.Digest != reports[0].Digest {
			t.Fatalf("rank %d ended with %v, and rank %d with %v", b[i].Rank.ID, report, b[0].Rank.ID, reports[0])
		}
	}
}

// Rejoin has some new processes of a running elastic job connect and train, and adds them to the batch.
func (b Batch) Rejoin(newcomers Ranks, train puppet.Order) Batch {
	b[0].Rank.job.t.Helper()
	// Those that get in first must train, or the others wait for a step that never ends.
	connecting := newcomers.Start("Connect", puppet.Order{})
	Eventually(b[0].Rank.job.t, func() string {
		for _, pending := range connecting {
			if pending.Done() {
				Batch{pending}.Must()
				b, connecting = append(slices.Clip(b), pending.Rank.Start("Train", train)), connecting.Without(pending.Rank.ID)
			}
		}
		if len(connecting) > 0 {
			return fmt.Sprintf("rank %d has not been admitted", connecting[0].Rank.ID)
		}
		return ""
	})
	return b
}
