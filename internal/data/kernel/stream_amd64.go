//go:build !purego

package kernel

import "unsafe"

const cacheLine = 64

// CopyStreaming copies min(len(dst), len(src)) bytes with stores that bypass the cache, and
// fences them so that they are visible before any later store. The slices must not overlap.
// It suits a destination that is too large to stay in cache.
func CopyStreaming(dst, src []byte) {
	size := min(len(dst), len(src))
	head := int(-uintptr(unsafe.Pointer(unsafe.SliceData(dst))) % cacheLine)
	lines := (size - head) / cacheLine
	if lines <= 0 || bestSet == portable {
		copy(dst, src)
		return
	}
	tail := head + lines*cacheLine
	copy(dst[:head], src)
	copy(dst[tail:], src[tail:])
	streamLines(&dst[head], &src[head], lines)
}

// streamLines needs dst aligned to a cache line, and at least one line.
//
//go:noescape
func streamLines(dst, src *byte, lines int)
