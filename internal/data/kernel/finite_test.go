package kernel

import (
	"bytes"
	"testing"
)

func TestOnlyNaNsAndInfinitiesSeemNotFinite(t *testing.T) {
	for dtype, c := range map[DType]struct{ largest, infinity []byte }{
		Float16:  {[]byte{0xFF, 0xFB}, []byte{0, 0x7C}},
		BFloat16: {[]byte{0x7F, 0xFF}, []byte{0x80, 0x7F}},
		Float32:  {[]byte{0xFF, 0xFF, 0x7F, 0xFF}, []byte{0, 0, 0x80, 0x7F}},
		Float64:  {[]byte{0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xEF, 0xFF}, []byte{0, 0, 0, 0, 0, 0, 0xF0, 0x7F}},
	} {
		for _, count := range []int{1, 16, 17, 1000, 1 << 20} {
			data := bytes.Repeat(c.largest, count)
			if SeemsNotFinite(dtype, data) {
				t.Errorf("%d finite %v", count, dtype)
			}
			// Any eighth of a buffer is looked at.
			spoilt := bytes.Repeat(c.infinity, (count+7)/8)
			if copy(data[len(data)-len(spoilt):], spoilt); !SeemsNotFinite(dtype, data) || SeemsNotFinite(Int32, data) {
				t.Errorf("%d %v that end with infinities", count, dtype)
			}
		}
	}
}

// The buffers take turns, so that their samples leave the cache.
func BenchmarkSeemsNotFinite(b *testing.B) {
	const size, buffers = 25 << 20, 20
	data := bytes.Repeat([]byte{1}, buffers*size+1<<16)
	for i := 0; b.Loop(); i++ {
		SeemsNotFinite(Float32, data[i%buffers*size+i/buffers*64%(1<<16):][:size])
	}
}
