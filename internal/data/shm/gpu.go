package shm

import "sync/atomic"

// GPU is what a rank with device memory tells its node. It stays zero on any other rank.
type GPU struct {
	// Summed and Spread count the peer path's finished hops: of its reduce-scatter, and of its all-gather.
	Summed, Spread Counter
	// Wish is one more than the sequence number of the newest call that the rank could run on the peer path.
	// Wide is the same for wide chunks. Both are written before Started.
	Wish, Wide atomic.Uint64
	// Stage says how far the rank has got with setting up and taking down that path.
	Stage atomic.Uint64
	_     [lineBytes - 24]byte
	// Name describes the rank's GPU, Handle locates its staging buffer, and Objection says why there is no peer path.
	Name, Handle, Objection Note
}

// Note is a short text that is written once.
type Note struct {
	length atomic.Uint32
	text   [3*lineBytes - 4]byte
}

// Set keeps as much of the text as fits, unless the note has been written already.
func (n *Note) Set(text string) {
	if n.length.Load() == 0 {
		n.length.Store(uint32(copy(n.text[:], text)))
	}
}

func (n *Note) String() string { return string(n.text[:min(n.length.Load(), uint32(len(n.text)))]) }
