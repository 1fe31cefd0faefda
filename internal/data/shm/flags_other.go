//go:build !amd64

package shm

import "sync/atomic"

// Publish is Store for a flag that is not followed by a look at a bell.
func Publish(flag *atomic.Uint64, value uint64) { flag.Store(value) }

// Own and Share are hints to the cache.
func Own([]byte)   {}
func Share([]byte) {}
