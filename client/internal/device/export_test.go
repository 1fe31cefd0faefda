//go:build cuda

package device

// ShrinkStaging makes a tensor of a few MiB take several blocks, each of at least a chunk.
func ShrinkStaging() { stagingBytes = 4<<20 + 64<<10 }
