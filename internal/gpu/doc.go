// Package gpu moves and reduces CUDA tensors in the trainer's own context, through gorgonia.org/cu.
//
// Without the build tag cuda it needs neither cgo nor CUDA, [Devices] returns [ErrUnavailable],
// and Device does not exist. With the tag, the driver is loaded on first use.
//
// # A staged call
//
// A Device is three side streams in the context of a tensor: one for loads (device to host), one
// for stores (host to device), and one for work within and between GPUs (Fold and Copy). Each
// runs in order and they overlap each other. Open one Device per group and context, so that a
// stalled group holds up no other.
//
//	d, err := gpu.Open(tensor, size) // once; for later tensors, Locate and compare with d.Place()
//	err = d.Pin(window)              // once
//
//	fence, err := d.Submit(stream)   // on the caller's thread, when the call is made
//
//	err = d.After(fence)             // in the polling loop, when the call's turn comes
//	err = d.Load(slot, tensor+offset)
//	ticket, err := d.Mark()
//	done, err := d.Reached(ticket)   // once true, the slot holds the data
//	err = d.Store(tensor+offset, slot)
//	ticket, err = d.Mark()           // once reached, the slot is free and any stream sees the result
//
// Queued work cannot be taken back. After a fault, Drain before a buffer returns to its owner.
// A call that begins with stores should first reach a ticket marked just behind After, so that
// none of them is ever stuck behind the caller's stream.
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
// Submit, After, Before, Join, Load, Store, Copy, Fold, Mark and Reached do not wait for the GPU.
// The calls that acquire or release memory or kernels are for set-up and tear-down: the driver
// may wait in them for all work in the context, the trainer's included.
package gpu
