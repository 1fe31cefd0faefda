// Package faults tests what every rank is told when something goes wrong, with real processes and signals.
package faults

import (
	"flag"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/internal/testjob"
)

func TestMain(m *testing.M) {
	// Most tests wait, so more of them fit than there are processors. The command line still wins.
	if err := flag.Set("test.parallel", "4"); err != nil {
		log.Fatal(err)
	}
	os.Exit(testbed.Main(m))
}

const (
	deadAfter = 2 * time.Second
	impatient = "RINGD_DEAD_AFTER=2s"
	// These bounds are promises of the product.
	promptly     = time.Second
	afterSilence = deadAfter + 2*time.Second
	// settle lets ranks get into a call.
	settle = 100 * time.Millisecond
)

var (
	small = puppet.Call{Kind: plan.AllReduce, Op: client.Sum, Count: 300}
	large = puppet.Call{Kind: plan.AllReduce, Op: client.Sum, Count: 1 << 20}
)

// eachLayout runs a test with four ranks on one node, and on three. In the latter, ranks 0 and 1 share a node.
func eachLayout(t *testing.T, test func(t *testing.T, layout []int)) {
	t.Parallel()
	for _, layout := range [][]int{{4}, {2, 1, 1}} {
		t.Run(fmt.Sprint(len(layout), "-node"), func(t *testing.T) {
			t.Parallel()
			test(t, layout)
		})
	}
}

// fault is what all ranks must be told. Zero values are not checked, apart from ranks.
type fault struct {
	cause  client.Cause
	ranks  []int
	host   string
	says   []string
	since  time.Time
	within time.Duration
	// untouched demands that no buffer was written.
	untouched bool
}

func (want fault) check(t *testing.T, batch testjob.Batch) []puppet.Report {
	t.Helper()
	reports := batch.Wait()
	for i, got := range reports {
		unsaid := slices.ContainsFunc(want.says, func(text string) bool { return !strings.Contains(got.Error, text) })
		if got.Cause != want.cause || !slices.Equal(got.Ranks, want.ranks) || want.host != "" && got.Host != want.host ||
			unsaid || want.untouched && got.Touched {
			t.Fatalf("rank %d got %v; want %+v", batch[i].Rank.ID, got, want)
		}
		if took := got.At.Sub(want.since); want.within > 0 && took > want.within {
			t.Errorf("rank %d heard after %v, not within %v: %v", batch[i].Rank.ID, took, want.within, got)
		}
	}
	return reports
}

func calling(call puppet.Call) puppet.Order { return puppet.Order{Call: call} }

// recovers checks that exactly these ranks go on, with right results from every kind of call.
func recovers(t *testing.T, ranks testjob.Ranks) {
	t.Helper()
	for _, report := range ranks.Must("Recover", puppet.Order{}) {
		if !slices.Equal(report.Members, ranks.IDs()) {
			t.Fatalf("after Recover the members are %v, not %v", report.Members, ranks.IDs())
		}
	}
	ranks.Must("Work", puppet.Order{Seed: 1, Count: 20})
}

// busy has ranks make random calls until one fails.
func busy(ranks testjob.Ranks) testjob.Batch {
	batch := ranks.Start("Work", puppet.Order{Seed: 2})
	time.Sleep(settle)
	return batch
}
