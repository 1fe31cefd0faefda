//go:build (amd64 || arm64) && !purego

package kernel

import "unsafe"

// A codecKernel takes at least one block, checks no bounds, and returns how many it has left undone. side is the headers or the carry.
type codecKernel func(dst, src, side *byte, blocks int, set instructionSet) int

func (k codecKernel) run(set instructionSet, dst, src, side []byte, blocks int) (done int) {
	if set == portable || blocks == 0 {
		return 0
	}
	return blocks - k(unsafe.SliceData(dst), unsafe.SliceData(src), unsafe.SliceData(side), blocks, set)
}

var (
	packers   = [...]codecKernel{2: pack16, 4: pack32, 8: pack64}
	unpackers = [...]codecKernel{2: unpack16, 4: unpack32, 8: unpack64}
)

func packVectors(set instructionSet, bodies, src, headers []byte, size int) bool {
	return packers[size].run(set, bodies, src, headers, len(headers)/packedHeaderBytes) > 0
}

func unpackVectors(set instructionSet, dst, bodies, headers []byte, size int) bool {
	return unpackers[size].run(set, dst, bodies, headers, len(headers)/packedHeaderBytes) > 0
}

func quantizeVectors(set instructionSet, dst, src, carry []byte) (blocks int) {
	blocks = len(src) / (4 * BlockElements)
	if len(carry) == 0 {
		return codecKernel(quantize).run(set, dst[:blocks*quantizedBytes], src, nil, blocks)
	}
	return codecKernel(quantizeCarrying).run(set, dst[:blocks*quantizedBytes], src, carry[:blocks*quantizedBytes], blocks)
}

func dequantizeVectors(set instructionSet, dst, src []byte) (blocks int) {
	blocks = len(dst) / (4 * BlockElements)
	return codecKernel(dequantize).run(set, dst, src[:blocks*quantizedBytes], nil, blocks)
}

func pack16(dst, src, side *byte, blocks int, set instructionSet) int
func pack32(dst, src, side *byte, blocks int, set instructionSet) int
func pack64(dst, src, side *byte, blocks int, set instructionSet) int
func unpack16(dst, src, side *byte, blocks int, set instructionSet) int
func unpack32(dst, src, side *byte, blocks int, set instructionSet) int
func unpack64(dst, src, side *byte, blocks int, set instructionSet) int
func quantize(dst, src, side *byte, blocks int, set instructionSet) int
func quantizeCarrying(dst, src, side *byte, blocks int, set instructionSet) int
func dequantize(dst, src, side *byte, blocks int, set instructionSet) int
