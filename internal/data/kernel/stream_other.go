//go:build !amd64 || purego

package kernel

// CopyStreaming copies min(len(dst), len(src)) bytes. The slices must not overlap.
// Only on amd64 do its stores bypass the cache.
func CopyStreaming(dst, src []byte) { copy(dst, src) }
