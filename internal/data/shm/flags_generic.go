//go:build !amd64 && !arm64

package shm

import "sync/atomic"

// LoadFence keeps earlier loads, plain ones too, ahead of later ones. An atomic sum is a full fence on every processor.
func LoadFence() { fence.Add(0) }

var fence atomic.Uint32

func relax() {}
