package buffer

import (
	"slices"
	"testing"
)

// recorder is a device that only notes what it is asked for.
type recorder []uintptr

func (r *recorder) Load(_ []byte, address uintptr)  { *r = append(*r, address) }
func (r *recorder) Store(address uintptr, _ []byte) { *r = append(*r, address) }
func (r *recorder) Mark() Ticket                    { return Ticket(len(*r)) }
func (*recorder) Reached(Ticket) (bool, error)      { return false, nil }

func TestHostMemoryIsCopiedAtOnce(t *testing.T) {
	memory, window := []byte("abcdef"), make([]byte, 2)
	part := Held(memory).Slice(1, 4)
	part.Load(window, 2)
	part.Store(0, window)
	if reached, _ := part.Reached(part.Mark()); !reached || string(memory) != "adedef" || !part.IsHeld() || part.OnDevice() {
		t.Errorf("%q, %+v", memory, part)
	}
}

func TestDeviceMemoryIsOnlyAnAddress(t *testing.T) {
	var device recorder
	part := On(&device, 0x1000, 64).Slice(16, 32)
	part.Load(make([]byte, 2), 1)
	part.Store(2, make([]byte, 2))
	if reached, _ := part.Reached(part.Mark()); reached || part.Bytes() != nil || !slices.Equal(device, recorder{0x1011, 0x1012}) {
		t.Errorf("%x, %+v", device, part)
	}
}

func TestOverlapsAgainstEveryByte(t *testing.T) {
	const size = 4
	for _, whole := range []Buffer{Host(make([]byte, size)), On(new(recorder), 0x1000, size)} {
		parts := map[uint]Buffer{}
		for start := range size + 1 {
			for end := start; end <= size; end++ {
				parts[1<<end-1<<start] = whole.Slice(start, end-start)
			}
		}
		for these, a := range parts {
			for those, b := range parts {
				if a.Overlaps(b) != (these&those != 0) {
					t.Errorf("bytes %04b and %04b", these, those)
				}
			}
		}
	}
}
