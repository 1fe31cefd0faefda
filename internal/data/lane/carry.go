package lane

import "github.com/ringd/ringd/internal/data/plan"

// carries holds the errors that rounding has left of each chunk of the buffers that come again. A chunk always takes the same lane.
type carries map[chunkOf]*[]byte

type chunkOf struct {
	buffer plan.BufferID
	chunk  int
}

// find returns nil for a buffer with no number.
func (c carries) find(buffer plan.BufferID, chunk int) *[]byte {
	if buffer == 0 {
		return nil
	}
	key := chunkOf{max(buffer, -buffer), chunk}
	if buffer < 0 || c[key] == nil {
		c[key] = new([]byte)
	}
	return c[key]
}
