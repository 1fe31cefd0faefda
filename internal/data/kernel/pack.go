package kernel

import (
	"encoding/binary"
	"errors"
	"math/bits"
	"slices"
)

// Packing shrinks floats without loss, since neighbours have similar exponents. An element's exponent is here the 8 bits
// below its sign, whatever its type.
//
// Packed data has a header of two bytes for each block, and then each block's body. The header holds the body's length in
// words of 8 bytes, and the block's largest exponent. A block whose bits are all zero has no body.
//
// For the body, a block is cut into rows of 64 bytes. The last row's elements are rotated left by one bit, and then byte k of
// each is swapped with the exponent of the element at the same place in row k. So the last row holds all exponents, and the
// others are sent as they are. After them comes a word for each bit that the exponents' distances from the largest need.
// Bit i of its byte b is from the distance at place 8i+b.

const (
	// BlockElements is how many elements are packed, or share a scale.
	BlockElements = 64
	// Slack is the capacity that packed data needs beyond its end.
	Slack = rowBytes

	rowBytes, packedHeaderBytes = 64, 2
)

// ErrBadPacking reports bytes that Pack cannot have written.
var ErrBadPacking = errors.New("damaged packed data")

// MostPacked bounds what some bytes of floats pack to, with the Slack.
func MostPacked(bytes int) int { return bytes + bytes/(2*BlockElements)*packedHeaderBytes + Slack }

// Pack takes whole blocks of elements of 2, 4 or 8 bytes, and returns how much of dst it has used. That must have MostPacked bytes.
func Pack(dst, src []byte, size int) int { return packWith(bestSet, dst, src, size) }

// Unpack fills dst, which is as long as what was packed. src may be any bytes, with capacity for the Slack.
func Unpack(dst, src []byte, size int) error { return unpackWith(bestSet, dst, src, size) }

func packWith(set instructionSet, dst, src []byte, size int) int {
	blocks := len(src) / (size * BlockElements)
	headers, bodies := dst[:blocks*packedHeaderBytes], dst[blocks*packedHeaderBytes:MostPacked(len(src))]
	if !packVectors(set, bodies, src, headers, size) {
		for header := range slices.Chunk(headers, packedHeaderBytes) {
			header[0], header[1] = packBlock(bodies, src[:size*BlockElements], size)
			bodies, src = bodies[8*int(header[0]):], src[size*BlockElements:]
		}
	}
	return packedBytes(headers, size)
}

func unpackWith(set instructionSet, dst, src []byte, size int) error {
	if size != 2 && size != 4 && size != 8 {
		return ErrBadPacking
	}
	blocks := len(dst) / (size * BlockElements)
	if len(dst) != blocks*size*BlockElements || len(src) < blocks*packedHeaderBytes || cap(src) < len(src)+Slack {
		return ErrBadPacking
	}
	headers, bodies := src[:blocks*packedHeaderBytes], src[blocks*packedHeaderBytes:]
	if packedBytes(headers, size) != len(src) {
		return ErrBadPacking
	}
	if !unpackVectors(set, dst, bodies, headers, size) {
		for header := range slices.Chunk(headers, packedHeaderBytes) {
			unpackBlock(dst[:size*BlockElements], bodies[:8*int(header[0])], header[1], size)
			bodies, dst = bodies[8*int(header[0]):], dst[size*BlockElements:]
		}
	}
	return nil
}

// packedBytes is the length of the data that starts with some headers, or -1 if one of them is impossible.
func packedBytes(headers []byte, size int) int {
	words, least := 0, byte((size-1)*rowBytes/8)
	for i := 0; i < len(headers); i += packedHeaderBytes {
		if headers[i]-least > 8 && headers[i] != 0 {
			return -1
		}
		words += int(headers[i])
	}
	return len(headers) + 8*words
}

func packBlock(body, block []byte, size int) (words, largest byte) {
	if slices.Max(block) == 0 {
		return 0, 0
	}
	rest := len(block) - rowBytes
	var exponents [rowBytes]byte
	copy(body, block[:rest])
	copy(exponents[:], block[rest:])
	rotateRow(exponents[:], size, 1)
	swapExponents(body[:rest], exponents[:], size)
	largest = slices.Max(exponents[:])
	planes := body[rest:][:8*bits.Len8(largest-slices.Min(exponents[:]))]
	clear(planes)
	for place, exponent := range exponents {
		for bit := range len(planes) / 8 {
			planes[8*bit+place%8] |= (largest - exponent) >> bit & 1 << (place / 8)
		}
	}
	return byte((rest + len(planes)) / 8), largest
}

func unpackBlock(block, body []byte, largest byte, size int) {
	if len(body) == 0 {
		clear(block)
		return
	}
	rest := copy(block[:len(block)-rowBytes], body)
	exponents, planes := block[rest:], body[rest:]
	for place := range exponents {
		exponents[place] = largest
		for bit := range len(planes) / 8 {
			exponents[place] -= planes[8*bit+place%8] >> (place / 8) & 1 << bit
		}
	}
	swapExponents(block[:rest], exponents, size)
	rotateRow(exponents, size, 8*size-1)
}

func rotateRow(row []byte, size, by int) {
	for element := range slices.Chunk(row, size) {
		var word [8]byte
		copy(word[:], element)
		value := binary.LittleEndian.Uint64(word[:])
		binary.LittleEndian.PutUint64(word[:], value<<by|value>>(8*size-by))
		copy(element, word[:])
	}
}

func swapExponents(rows, last []byte, size int) {
	for at := 0; at < len(rows); at += size {
		high, other := rows[at+size-2:], &last[at%rowBytes+at/rowBytes]
		old := binary.LittleEndian.Uint16(high)
		binary.LittleEndian.PutUint16(high, old&^(0xFF<<7)|uint16(*other)<<7)
		*other = byte(old >> 7)
	}
}
