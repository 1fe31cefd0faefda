// Package buffer describes where a call's data comes from and goes to.
package buffer

import (
	"unsafe"

	"github.com/ringd/ringd/internal/data/kernel"
)

// Ticket stands for the copies that a device had been given when it was issued. Zero is always reached.
type Ticket uint64

// Device queues copies between its memory and a window. Those that are queued together may run in any order.
type Device interface {
	Load(window []byte, address uintptr)
	Store(address uintptr, window []byte)
	Mark() Ticket
	// Reached also returns the first error of the other methods.
	Reached(Ticket) (bool, error)
}

// Buffer is a range of host memory, of device memory, or of an elastic group's held result. It is a value of four
// words, which the compiler keeps in registers.
type Buffer struct {
	host    unsafe.Pointer
	address uintptr
	size    int
	// memory is nil for a caller's host memory.
	memory *struct{ Device }
}

var held = new(struct{ Device })

// Host returns a caller's host memory.
func Host(memory []byte) Buffer {
	return Buffer{host: unsafe.Pointer(unsafe.SliceData(memory)), size: len(memory)}
}

// Held returns host memory that all ranks of the node share, and of which each writes only its own slices.
func Held(memory []byte) Buffer {
	return Buffer{host: Host(memory).host, size: len(memory), memory: held}
}

// Absent returns a buffer that has a length and no memory, for a call whose data another backend carries.
func Absent(bytes int) Buffer { return Buffer{size: bytes} }

// On returns device memory.
func On(device Device, address uintptr, bytes int) Buffer {
	return Buffer{memory: &struct{ Device }{device}, address: address, size: bytes}
}

// Len counts bytes.
func (b Buffer) Len() int { return b.size }

func (b Buffer) IsHost() bool { return b.memory == nil }

func (b Buffer) OnDevice() bool { return b.memory != nil && b.memory != held }

func (b Buffer) IsHeld() bool { return b.memory == held }

// Address is where the buffer starts. Hosts and devices share one address space.
func (b Buffer) Address() uintptr { return uintptr(b.host) + b.address }

// Bytes is nil on a device.
func (b Buffer) Bytes() []byte {
	if b.host == nil {
		return nil
	}
	return unsafe.Slice((*byte)(b.host), b.size)
}

// Slice returns some bytes from an offset on. They must lie inside the buffer.
func (b Buffer) Slice(offset, bytes int) Buffer {
	if b.OnDevice() {
		b.address += uintptr(offset)
	} else {
		b.host = unsafe.Pointer(unsafe.SliceData(b.Bytes()[offset : offset+bytes]))
	}
	b.size = bytes
	return b
}

// Overlaps reports whether two buffers have a byte in common.
func (b Buffer) Overlaps(other Buffer) bool {
	return b.size > 0 && other.size > 0 && b.Address() < other.Address()+uintptr(other.size) && other.Address() < b.Address()+uintptr(b.size)
}

// Load fills a part of a window from an offset. On a device that has happened once a later Mark is Reached.
func (b Buffer) Load(window []byte, offset int) {
	if b.OnDevice() {
		b.memory.Load(window, b.address+uintptr(offset))
	} else {
		copy(window, b.Bytes()[offset:offset+len(window)])
	}
}

// Store is the reverse of Load.
func (b Buffer) Store(offset int, window []byte) {
	if b.OnDevice() {
		b.memory.Store(b.address+uintptr(offset), window)
	} else {
		copy(b.Bytes()[offset:offset+len(window)], window)
	}
}

// streamBytes is an output that would push itself out of the cache before its caller reads it.
const streamBytes = 8 << 20

// StoreOnce is Store for memory that the call does not read, in an output of some bytes in all. It spares a large one the
// fetch of each cache line.
func (b Buffer) StoreOnce(offset int, window []byte, outputBytes int) {
	if outputBytes >= streamBytes && b.IsHost() {
		kernel.CopyStreaming(b.Bytes()[offset:offset+len(window)], window)
	} else {
		b.Store(offset, window)
	}
}

// Mark returns a ticket for the copies so far.
func (b Buffer) Mark() Ticket {
	if !b.OnDevice() {
		return 0
	}
	return b.memory.Mark()
}

// Reached polls a ticket.
func (b Buffer) Reached(ticket Ticket) (bool, error) {
	if ticket == 0 {
		return true, nil
	}
	return b.memory.Reached(ticket)
}

// Total counts the bytes of some buffers.
func Total(buffers []Buffer) (bytes int) {
	for _, b := range buffers {
		bytes += b.size
	}
	return bytes
}
