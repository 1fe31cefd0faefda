// Package chaos runs random calls on random layouts, and strikes them with random faults. A seed fixes all three,
// though not the instant at which a fault meets a call.
package chaos

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/tests/internal/puppet"
	"github.com/ringd/ringd/tests/internal/testjob"
)

var (
	faultCount = flag.Int("faults", 60, "strike this many times, in jobs of 20")
	firstSeed  = flag.Uint64("seed", 1, "the first job's seed; the others count on from it")
)

const (
	faultsPerJob = 20
	deadAfter    = "RINGD_DEAD_AFTER=2s"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

// tally counts the faults that have been checked, by kind.
type tally struct {
	sync.Mutex
	kinds map[string]int
}

func (t *tally) add(kind string) {
	t.Lock()
	defer t.Unlock()
	t.kinds[kind]++
}

func (t *tally) String() string {
	var text strings.Builder
	total := 0
	for _, kind := range slices.Sorted(maps.Keys(t.kinds)) {
		fmt.Fprintf(&text, "\n%5d %s", t.kinds[kind], kind)
		total += t.kinds[kind]
	}
	return fmt.Sprintf("%d faults checked:%s", total, text.String())
}

func TestChaos(t *testing.T) {
	checked := &tally{kinds: map[string]int{}}
	t.Cleanup(func() { t.Log(checked) })
	for job := range (*faultCount + faultsPerJob - 1) / faultsPerJob {
		seed := *firstSeed + uint64(job)
		t.Run(fmt.Sprint("seed-", seed), func(t *testing.T) {
			t.Parallel()
			s := &storm{T: t, random: rand.New(rand.NewPCG(seed, 0)), checked: checked, left: min(faultsPerJob, *faultCount-job*faultsPerJob)}
			t.Cleanup(func() {
				if t.Failed() {
					t.Logf("what happened:\n%s", strings.Join(s.history, "\n"))
				}
			})
			for s.left > 0 {
				[]func(){s.programs, s.ordinary, s.elastic}[seed%3]()
			}
		})
	}
}

// storm is one seed's faults.
type storm struct {
	*testing.T
	*testjob.Job
	random  *rand.Rand
	checked *tally
	left    int
	history []string
	// mend ends a fault that would last.
	mend func()
}

func (s *storm) note(format string, arguments ...any) {
	s.history = append(s.history, time.Now().Format("15:04:05.000 ")+fmt.Sprintf(format, arguments...))
}

func (s *storm) survived(kind string) {
	s.checked.add(kind)
	s.left--
}

func (s *storm) launch(settings ...string) (nodes int) {
	layout := make([]int, 1+s.random.IntN(5))
	for node := range layout {
		layout[node] = 1 + s.random.IntN(max(5-len(layout), 2))
	}
	layout[s.random.IntN(len(layout))]++
	settings = append(settings, deadAfter, fmt.Sprint("RINGD_ENCRYPT=", s.random.IntN(4) == 0), fmt.Sprint("RINGD_STREAMS=", 1+s.random.IntN(2)))
	s.note("layout %v with %v", layout, settings)
	s.Job = testjob.Launch(s.T, layout, settings...)
	return len(layout)
}

// pause lets a fault meet the calls at any point.
func (s *storm) pause() { time.Sleep(time.Duration(s.random.Int64N(int64(20 * time.Millisecond)))) }

// choose draws a key, each as often as its weight says.
func (s *storm) choose(weights map[string]int) string {
	var lots []string
	for _, key := range slices.Sorted(maps.Keys(weights)) {
		lots = append(lots, slices.Repeat([]string{key}, weights[key])...)
	}
	return lots[s.random.IntN(len(lots))]
}

func (s *storm) hosts(ranks testjob.Ranks) int {
	hosts := map[string]bool{}
	for _, rank := range ranks {
		hosts[s.Host(rank.ID)] = true
	}
	return len(hosts)
}

// mayLoseNode applies the quorum rule: of two nodes, only the first goes on alone.
func (s *storm) mayLoseNode(ranks testjob.Ranks, victim *testjob.Rank) bool {
	return s.hosts(ranks) > 2 || s.Host(ranks[0].ID) != s.Host(victim.ID)
}

// checkLeaks allows each process what its one group needs. What ended epochs have leaked adds up to more.
func (s *storm) checkLeaks(ranks testjob.Ranks, elastic bool) {
	const rankFiles, daemonFiles, filesPerRank, filesPerPeer = 22, 20, 3, 10
	// A rank has a link to each remote rank, and one for each lane and peer.
	links := len(ranks) + 4*(s.hosts(ranks)-1)
	windows := 1
	if elastic {
		windows++ // the held result
	}
	amiss := func(who string, p *os.Process, mostWindows, mostFiles int) string {
		mapped, err := puppet.Windows(p.Pid)
		files, listErr := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.Pid))
		if err != nil || listErr != nil || len(mapped) > mostWindows || len(files) > mostFiles {
			return fmt.Sprintf("%s has %d windows mapped and %d descriptors; want at most %d and %d (%v, %v)",
				who, len(mapped), len(files), mostWindows, mostFiles, err, listErr)
		}
		return ""
	}
	for _, rank := range ranks {
		testjob.Eventually(s.T, func() string {
			return amiss(fmt.Sprint("rank ", rank.ID), rank.Process, windows, rankFiles+links) + amiss("the daemon on "+s.Host(rank.ID),
				rank.Daemon, 1, daemonFiles+(filesPerRank+3*len(ranks))*len(s.Node(rank.ID))+filesPerPeer*(s.hosts(ranks)-1))
		})
	}
}
