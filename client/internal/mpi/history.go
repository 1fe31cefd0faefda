package mpi

import (
	"slices"
	"sort"

	"github.com/ringd/ringd/internal/wire"
)

// mostRuns bounds a history whose neighbours lag far behind, or never answer.
const mostRuns = 1 << 16

// digest stands for a series of calls. Essence leaves out what wire.MPICall.Essence does.
type digest struct {
	_msgpack       struct{} `msgpack:",as_array"` //nolint:unused // as in a mark
	Essence, Whole uint64
}

// Signature is a call with its digest.
type Signature struct {
	wire.MPICall
	digest digest
}

// Sign returns a signature, which its caller may keep for the calls that come again.
func Sign(call wire.MPICall) *Signature {
	var words uint64
	for _, text := range [...]string{call.Name, call.Type, call.Op} {
		for i := range len(text) {
			words = mix(words, uint64(text[i]))
		}
	}
	words = mix(words, uint64(call.Root))
	return &Signature{call, digest{Essence: mix(words, call.Essence().Count), Whole: mix(words, call.Count)}}
}

// mix adds a number to a hash. The library's hashes are either too slow for each call, or differ from process to process.
func mix(hash, number uint64) uint64 {
	const odd = 0x9e3779b97f4a7c15
	hash = (hash*odd + number + 1) * odd
	return hash ^ hash>>29
}

// A run is the same call, made again and again from one place. It holds the calls after start, up to end.
type run struct {
	start, end uint64
	call       *Signature
	site       uintptr
	// before is the digest of all calls up to start.
	before digest
}

// digestAt weighs the n-th call with 2n-1. So the order of calls counts, and yet a run is added up in one step.
func (r *run) digestAt(n uint64) digest {
	weight := n*n - r.start*r.start
	return digest{Essence: r.before.Essence + weight*r.call.digest.Essence, Whole: r.before.Whole + weight*r.call.digest.Whole}
}

// history is a rank's collectives on one communicator. They are numbered from 1, and it keeps those after oldest, up to made.
type history struct {
	runs         []run
	oldest, made uint64
	// forgotten is the digest of the calls up to oldest.
	forgotten digest
}

func (h *history) add(call *Signature, site uintptr) {
	h.made++
	before := h.forgotten
	if len(h.runs) > 0 {
		last := &h.runs[len(h.runs)-1]
		if last.call == call && last.site == site {
			last.end++
			return
		}
		before = last.digestAt(last.end)
	}
	h.runs = append(h.runs, run{h.made - 1, h.made, call, site, before})
	if len(h.runs) > mostRuns {
		h.forget(h.runs[mostRuns/2].start)
	}
}

// retract takes the newest call back.
func (h *history) retract() {
	if len(h.runs) == 0 {
		return
	}
	h.made--
	last := &h.runs[len(h.runs)-1]
	last.end--
	if last.end == last.start {
		h.runs = h.runs[:len(h.runs)-1]
	}
}

// runOf needs a call that is kept.
func (h *history) runOf(n uint64) *run { return &h.runs[h.index(n)] }

func (h *history) index(n uint64) int {
	return sort.Search(len(h.runs), func(i int) bool { return h.runs[i].end >= n })
}

// digestAt covers the first n calls, for an n from oldest to made.
func (h *history) digestAt(n uint64) digest {
	if n == h.oldest {
		return h.forgotten
	}
	return h.runOf(n).digestAt(n)
}

// forget drops the runs that end by a call. The newest stays, since the rank may still be in it.
func (h *history) forget(through uint64) {
	if first := min(h.index(through+1), len(h.runs)-1); first > 0 {
		h.oldest, h.forgotten = h.runs[first].start, h.runs[first].before
		h.runs = slices.Delete(h.runs, 0, first)
	}
}
