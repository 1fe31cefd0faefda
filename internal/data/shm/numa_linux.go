package shm

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Claim asks for a rank's own pages on the NUMA node that it runs on. Its first touch would put them there, but a GPU of
// another rank's may pin the whole window before that.
func (w *Window) Claim(local int) {
	const preferred = 1 // MPOL_PREFERRED
	var mask [16]uint64
	_, node, ok := getcpu()
	if !ok || int(node) >= 64*len(mask)-1 {
		return
	}
	mask[node/64] = 1 << (node % 64)
	l := &w.layout
	for _, own := range [][]byte{w.memory[l.ranks+local*l.rankBytes:][:l.rankBytes], w.memory[l.slotData+local*w.Slots*l.chunkBytes:][:w.Slots*l.chunkBytes]} {
		// A sandbox may refuse, and the pages then land where they are first touched.
		_, _, _ = unix.Syscall6(unix.SYS_MBIND, uintptr(unsafe.Pointer(&own[0])), uintptr(len(own)), preferred, uintptr(unsafe.Pointer(&mask)), uintptr(64*len(mask)), 0)
	}
}
