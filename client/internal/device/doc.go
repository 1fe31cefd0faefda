// Package device starts calls whose buffers are CUDA memory. The Go and C APIs share it.
//
// A call begins once the caller's stream has done what was queued before it, and ends when its last copy has.
package device
