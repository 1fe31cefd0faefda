package shm

import (
	"sync/atomic"
	"unsafe"
)

// Publish is Store for a flag that is not followed by a look at a bell. It keeps its place after earlier stores,
// as all do on this processor, but does not wait for them.
//
//go:noinline
func Publish(flag *atomic.Uint64, value uint64) { *(*uint64)(unsafe.Pointer(flag)) = value }

// LoadFence keeps earlier loads, plain ones too, ahead of later ones, as this processor does by itself.
func LoadFence() {}

// relax spares a spinning core the pipeline flush when the flag changes, and makes room for its other thread.
func relax()

// Own starts to fetch memory that is about to be written.
//
//go:noescape
func Own(memory []byte)

// Share moves memory that another core is about to read to the cache that they share, where the processor can.
//
//go:noescape
func Share(memory []byte)
