// Package gpu moves and reduces CUDA tensors in the trainer's own context, through gorgonia.org/cu.
//
// Without the build tag cuda it needs neither cgo nor CUDA, and can only [Survey] the GPUs.
// Either way, the driver is loaded on first use.
//
// # A staged call
//
// A Device is three side streams in the context of a tensor: one for loads (device to host), one
// for stores (host to device), and one for work within and between GPUs (Fold and Copy). Each
// runs in order and they overlap each other. Open one Device per group and context, so that a
// stalled group holds up no other.
//
//	place, err := gpu.Locate(tensor, size)
//	fence, err := place.Follow(stream) // on the caller's thread, when the call is made
//
//	d, err := place.Open()             // once per place
//	err = d.Pin(window)                // once
//
//	ready, err := fence.Passed()       // in the polling loop; once true, the tensor is ours
//	err = d.Load(slot, tensor+offset)
//	ticket, err := d.Mark()
//	done, err := d.Reached(ticket)     // once true, the slot holds the data
//	err = d.Store(tensor+offset, slot)
//	ticket, err = d.Mark()             // once reached, the slot is free and any stream sees the result
//
// Queued work cannot be taken back. After a fault, Drain before a buffer returns to its owner.
//
// # The peer path
//
// Each rank Allocs staging buffers, Exports them, and Imports its neighbour's. A hop of the ring
// is a Fold that reads the neighbour's buffer. Nothing on the GPU waits for another process: a
// rank publishes its progress through host memory once the hop's ticket is reached. At the end,
// every rank Releases its imports before any rank Frees what it exported.
//
// # What blocks
//
// Follow, Passed, Load, Store, Copy, Fold, Mark and Reached do not wait for the GPU.
// The calls that acquire or release memory or kernels are for set-up and tear-down: the driver
// may wait in them for all work in the context, the trainer's included.
package gpu
