package lane

import "github.com/ringd/ringd/internal/data/plan"

// carries holds the errors that rounding has left of the buffers that come again. A chunk always takes the same lane.
type carries map[uint16]*carry

type carry struct {
	buffer plan.BufferID
	// first is the buffer's first call. It keeps no errors, so that a buffer which never comes again takes no memory.
	first  plan.Signature
	chunks map[int]*[]byte
}

// find returns nil if no errors are to be kept. A buffer that comes with other arguments starts afresh.
func (c carries) find(buffer plan.BufferID, call plan.Signature, chunk int) *[]byte {
	if buffer == 0 {
		return nil
	}
	known := c[uint16(buffer)]
	if known == nil || known.buffer != buffer || known.first.Kind != call.Kind || known.first.Count != call.Count {
		known = &carry{buffer, call, map[int]*[]byte{}}
		c[uint16(buffer)] = known
	}
	if known.first.Seq != call.Seq && known.chunks[chunk] == nil {
		known.chunks[chunk] = new([]byte)
	}
	return known.chunks[chunk]
}
