package kernel

import "encoding/binary"

// The exponents' bits, in an element's last two bytes.
var exponentMasks = [...]uint16{Float32: 0x7F80, Float64: 0x7FF0, Float16: 0x7C00, BFloat16: 0x7F80}

// SeemsNotFinite looks for a NaN or an infinity among 16 elements, and one more for each 64 KiB. One in a loss reaches nearly all gradients.
func SeemsNotFinite(t DType, data []byte) bool {
	if !t.IsFloat() {
		return false
	}
	mask, size := exponentMasks[t], t.Size()
	stride := size
	if len(data) > 16*size {
		// An odd number of elements does not keep to one column of a matrix.
		stride *= len(data)/size/(16+len(data)>>16) | 1
	}
	for end := size; end <= len(data); end += stride {
		if binary.LittleEndian.Uint16(data[end-2:])&mask == mask {
			return true
		}
	}
	return false
}
