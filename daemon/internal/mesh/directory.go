package mesh

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

const (
	// rumourLife is how long a daemon that memberlist does not vouch for counts as alive.
	rumourLife = 10 * time.Second
	// tombstoneLife is how long a dead daemon is remembered, so that old rumours cannot revive it.
	tombstoneLife = 10 * time.Minute
)

// source says how a card arrived.
type source int

const (
	fromMemberlist source = iota
	fromOwner
	fromRumour
)

// directory holds the newest card of every known daemon. It calls nothing while locked, so
// memberlist's callbacks may use it.
type directory struct {
	mu       sync.Mutex
	own      *entry
	entries  map[uint64]*entry // by boot id, own included
	claiming map[uint64]*entry // those that have claims
	changed  chan struct{}     // closed and replaced when a claim may have appeared
}

type entry struct {
	card
	member bool      // memberlist believes it alive
	gone   bool      // a dial has shown otherwise
	expiry time.Time // until when it lives without being a member
}

func (e *entry) live() bool {
	return !e.Left && !e.gone && (e.member || time.Now().Before(e.expiry))
}

func newDirectory(self wire.Node) *directory {
	own := &entry{card: card{Node: self, Version: 1}, member: true}
	return &directory{own: own, entries: map[uint64]*entry{self.Boot: own}, claiming: map[uint64]*entry{}, changed: make(chan struct{})}
}

func (d *directory) nextChange() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.changed
}

// reviewClaims must follow each change of an entry. It wakes those who look for a claim.
func (d *directory) reviewClaims(e *entry) {
	if len(e.Claims) == 0 {
		delete(d.claiming, e.Node.Boot)
		return
	}
	d.claiming[e.Node.Boot] = e
	close(d.changed)
	d.changed = make(chan struct{})
}

func (d *directory) learn(c card, from source) {
	d.mu.Lock()
	defer d.mu.Unlock()
	e := d.entries[c.Node.Boot]
	if e == d.own {
		return
	}
	if e == nil {
		e = &entry{}
		d.entries[c.Node.Boot] = e
	}
	news := e.Node.Boot == 0 || c.Version > e.Version
	if news {
		e.card = c
	}
	if news || from == fromOwner {
		e.expiry = time.Now().Add(rumourLife)
	}
	e.member = e.member || from == fromMemberlist
	d.reviewClaims(e)
}

func (d *directory) noteDeath(boot uint64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	now := time.Now()
	if e := d.entries[boot]; e != nil && e != d.own {
		e.member, e.expiry = false, now
	}
	isForgotten := func(_ uint64, e *entry) bool { return !e.member && now.Sub(e.expiry) > tombstoneLife }
	maps.DeleteFunc(d.entries, isForgotten)
	maps.DeleteFunc(d.claiming, isForgotten)
}

func (d *directory) setGone(boot uint64, gone bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if e := d.entries[boot]; e != nil && e != d.own && e.gone != gone {
		e.gone = gone
		d.reviewClaims(e)
	}
}

// setClaim replaces or removes this daemon's claim to a key, and reports whether that is a change.
func (d *directory) setClaim(c claim, leads bool) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	claims := slices.DeleteFunc(slices.Clone(d.own.Claims), func(old claim) bool { return old.Key == c.Key })
	if leads {
		claims = append(claims, c)
	}
	if slices.Equal(claims, d.own.Claims) {
		return false
	}
	d.own.Claims = claims
	d.own.Version++
	d.reviewClaims(d.own)
	return true
}

func (d *directory) ownCard() card {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.own.card
}

// claimant prefers a running claim to a forming one, and then the lowest boot id.
func (d *directory) claimant(key uint64) (best card, ok bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	running := false
	for _, e := range d.claiming {
		for _, c := range e.Claims {
			better := !ok || c.Running && !running || c.Running == running && e.Node.Boot < best.Node.Boot
			if c.Key == key && better && e.live() {
				best, running, ok = e.card, c.Running, true
			}
		}
	}
	return best, ok
}

// lookUp returns a copy of a daemon's entry, which is empty if there is none.
func (d *directory) lookUp(boot uint64) entry {
	d.mu.Lock()
	defer d.mu.Unlock()
	return *cmp.Or(d.entries[boot], new(entry))
}

func (d *directory) others() []wire.Node {
	d.mu.Lock()
	defer d.mu.Unlock()
	nodes := make([]wire.Node, 0, len(d.entries))
	for _, e := range d.entries {
		if e != d.own && e.live() {
			nodes = append(nodes, e.Node)
		}
	}
	return nodes
}

// sample returns up to count other live daemons, chosen at random.
func (d *directory) sample(count int) []wire.Node {
	nodes := d.others()
	rand.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	return nodes[:min(count, len(nodes))]
}
