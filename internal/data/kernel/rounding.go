package kernel

import "fmt"

// Rounding is a short form in which float32 elements cross the network. It takes them in blocks, and pads the last.
type Rounding uint8

// Exact is no rounding, and has no form. ToInt8 has a scale for each block.
const (
	Exact Rounding = iota
	ToBFloat16
	ToInt8
)

func (r Rounding) String() string {
	if r > ToInt8 {
		return fmt.Sprintf("rounding(%d)", uint8(r))
	}
	return [...]string{"none", "bf16", "int8"}[r]
}

// BlockBytes is the length of a rounded block.
func (r Rounding) BlockBytes() int {
	if r == ToInt8 {
		return quantizedBytes
	}
	return 2 * BlockElements
}

// Bytes is the length that some bytes of float32 have once they are rounded.
func (r Rounding) Bytes(plain int) int {
	return (plain + 4*BlockElements - 1) / (4 * BlockElements) * r.BlockBytes()
}

// Round writes r.Bytes(len(src)) bytes. NaNs and infinities stay what they are. Unless carry is empty, ToInt8 adds the errors
// that it has left there the last time, and leaves the new ones. It is then as long as the result, and starts as zeros.
func (r Rounding) Round(dst, src, carry []byte) {
	if r == ToInt8 {
		quantizeWith(bestSet, dst, src, carry)
		return
	}
	Fold{In: Float32, Out: BFloat16, Op: Sum}.Run(dst[:len(src)/2], nil, [][]byte{src})
	clear(dst[len(src)/2 : r.Bytes(len(src))])
}

// Restore fills dst with float32 elements. src may be any r.Bytes(len(dst)) bytes.
func (r Rounding) Restore(dst, src []byte) {
	if r == ToInt8 {
		dequantizeWith(bestSet, dst, src)
		return
	}
	Fold{In: BFloat16, Out: Float32, Op: Sum}.Run(dst, nil, [][]byte{src})
}
