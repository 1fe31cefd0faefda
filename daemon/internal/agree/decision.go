package agree

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/ringd/ringd/internal/wire"
)

// Together these limits keep the largest decision within one control message.
const (
	// MaxNodes bounds the member list of an epoch.
	MaxNodes = 1024
	// maxRanks is shared out evenly among the nodes, so that any set of reports can be merged.
	maxRanks = 1 << 18
	// maxApplicants bounds the newcomers of one decision. The rest wait for the next.
	maxApplicants = 1024
	maxHostBytes  = 255
	maxAddrs      = 32
	maxAddrBytes  = 64
	maxNoteBytes  = 1024
)

// Report is what one node brings to the agreement.
type Report struct {
	// Ranks holds the original ids of the node's ranks that go on. It may be empty.
	Ranks []int `msgpack:"ranks"`
	// Held counts the epoch's elastic calls whose whole result the node holds or has held.
	Held uint64 `msgpack:"held"`
	// Applicants is set only at a step boundary.
	Applicants []Applicant `msgpack:"applicants"`
	// Note is passed on to the decision unread.
	Note []byte `msgpack:"note,omitempty"`
}

// Applicant is a newcomer that asks to be admitted.
type Applicant struct {
	Rank   int       `msgpack:"rank"`
	Node   wire.Node `msgpack:"node"`
	Ticket uint64    `msgpack:"ticket"`
	Lanes  int       `msgpack:"lanes"`
}

// Survivor is a node of the old list, with its ranks that go on.
type Survivor struct {
	Node  int    `msgpack:"node"`
	Ranks []int  `msgpack:"ranks"`
	Note  []byte `msgpack:"note,omitempty"`
}

// Decision is the next member list and the fate of the call in flight.
type Decision struct {
	// Survivors ascends by node, and holds only nodes with ranks.
	Survivors []Survivor `msgpack:"survivors"`
	// Committed is the least Held of the survivors, or 0 if there are none.
	Committed uint64 `msgpack:"committed"`
	// Admitted ascends by rank, and holds no rank that survives.
	Admitted []Applicant `msgpack:"admitted"`
}

// merge makes a decision of the given nodes' reports. Where two name one rank, the lower node wins.
func merge(nodes []int, reports map[int]versionedReport) Decision {
	var decision Decision
	taken := map[int]bool{}
	for _, node := range nodes {
		report := reports[node]
		survivor := Survivor{Node: node, Note: report.Note}
		for _, rank := range report.Ranks {
			if !taken[rank] {
				taken[rank] = true
				survivor.Ranks = append(survivor.Ranks, rank)
			}
		}
		if len(survivor.Ranks) == 0 {
			continue
		}
		if len(decision.Survivors) == 0 || report.Held < decision.Committed {
			decision.Committed = report.Held
		}
		decision.Survivors = append(decision.Survivors, survivor)
	}
	admitted := map[int]Applicant{}
	for _, node := range nodes {
		for _, applicant := range reports[node].Applicants {
			if !taken[applicant.Rank] && len(admitted) < maxApplicants {
				taken[applicant.Rank] = true
				admitted[applicant.Rank] = applicant
			}
		}
	}
	decision.Admitted = slices.SortedFunc(maps.Values(admitted), func(a, b Applicant) int {
		return cmp.Compare(a.Rank, b.Rank)
	})
	return decision
}

// Validate says why a report could not carry the applicant, so that it can be refused when it applies.
func (a Applicant) Validate() error {
	switch {
	case !isRank(a.Rank):
		return fmt.Errorf("an applicant has the impossible rank %d", a.Rank)
	case a.Lanes < 0:
		return fmt.Errorf("applicant rank %d asks for %d streams", a.Rank, a.Lanes)
	case len(a.Node.Host) > maxHostBytes:
		return fmt.Errorf("applicant rank %d has a host name of more than %d bytes", a.Rank, maxHostBytes)
	case len(a.Node.Addrs) > maxAddrs:
		return fmt.Errorf("applicant rank %d has more than %d addresses; set --interface", a.Rank, maxAddrs)
	case slices.ContainsFunc(a.Node.Addrs, func(addr string) bool { return len(addr) > maxAddrBytes }):
		return fmt.Errorf("applicant rank %d has an address of more than %d bytes", a.Rank, maxAddrBytes)
	}
	return nil
}

func (r Report) validate(nodes int) error {
	if limit := maxRanks / nodes; len(r.Ranks) > limit {
		return fmt.Errorf("%d ranks on one of %d nodes exceed the limit of %d", len(r.Ranks), nodes, limit)
	}
	for _, rank := range r.Ranks {
		if !isRank(rank) {
			return fmt.Errorf("rank %d is impossible", rank)
		}
	}
	if len(r.Note) > maxNoteBytes {
		return fmt.Errorf("a note of %d bytes exceeds the limit of %d", len(r.Note), maxNoteBytes)
	}
	if len(r.Applicants) > maxApplicants {
		return fmt.Errorf("%d applicants exceed the limit of %d", len(r.Applicants), maxApplicants)
	}
	for _, applicant := range r.Applicants {
		if err := applicant.Validate(); err != nil {
			return err
		}
	}
	return nil
}

func (d Decision) validate(nodes int) error {
	var ranks []int
	previous := -1
	for _, survivor := range d.Survivors {
		if survivor.Node <= previous || survivor.Node >= nodes || len(survivor.Ranks) == 0 {
			return fmt.Errorf("survivor %d is out of order, not among the %d nodes, or without ranks", survivor.Node, nodes)
		}
		if err := (Report{Ranks: survivor.Ranks, Note: survivor.Note}).validate(nodes); err != nil {
			return err
		}
		previous = survivor.Node
		ranks = append(ranks, survivor.Ranks...)
	}
	if err := (Report{Applicants: d.Admitted}).validate(nodes); err != nil {
		return err
	}
	previous = -1
	for _, applicant := range d.Admitted {
		if applicant.Rank <= previous {
			return fmt.Errorf("admitted rank %d is out of order", applicant.Rank)
		}
		previous = applicant.Rank
		ranks = append(ranks, applicant.Rank)
	}
	slices.Sort(ranks)
	if len(slices.Compact(ranks)) < len(ranks) {
		return errors.New("a rank is listed twice")
	}
	return nil
}

func isRank(rank int) bool {
	return rank >= 0 && rank <= math.MaxInt32
}
