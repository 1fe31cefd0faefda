package bench

import (
	"bytes"
	"encoding/binary"
	"math"

	"github.com/ringd/ringd/internal/data/kernel"
)

// period is prime, so that a chunk in the wrong place shows.
const period = 1021

// A pattern gives each rank's input, and so every output. The values are small integers that reduce
// exactly in any order, for any number of ranks. Each round has other values.
type pattern struct {
	Call
	round int
}

// value is element i of a rank's input.
func (p pattern) value(rank, i int) int64 {
	i %= period
	hash := uint64(rank*period+i+1)*0x9E3779B97F4A7C15 + uint64(p.round)
	hash = (hash ^ hash>>31) * 0xD6E8FEB86659FD93
	random := int64(hash >> 33)
	exact := exactUpTo(p.DType)
	turn := int64((rank + i) % p.Size)
	switch {
	case !p.Collective.reduces():
	case p.Op == kernel.Prod && turn >= 4:
		return 1
	case p.Op == kernel.Prod:
		return 1 + random%3
	case (p.Op == kernel.Sum || p.Op == kernel.Avg) && turn >= exact:
		return 0
	case p.Op == kernel.Sum || p.Op == kernel.Avg:
		return random % (max(exact/int64(p.Size), 1) + 1)
	}
	return random % exact
}

// exactUpTo is a bound up to which the type holds every integer.
func exactUpTo(t kernel.DType) int64 {
	switch t {
	case kernel.Int8, kernel.Uint8:
		return math.MaxInt8
	case kernel.BFloat16:
		return 1 << 8
	case kernel.Float16, kernel.Int16:
		return 1 << 11
	}
	return 1 << 24
}

func (p pattern) reduced(i int) float64 {
	result := p.value(0, i)
	for rank := 1; rank < p.Size; rank++ {
		switch value := p.value(rank, i); p.Op {
		case kernel.Sum, kernel.Avg:
			result += value
		case kernel.Prod:
			result *= value
		case kernel.Min:
			result = min(result, value)
		case kernel.Max:
			result = max(result, value)
		case kernel.And:
			result &= value
		case kernel.Or:
			result |= value
		case kernel.Xor:
			result ^= value
		}
	}
	if p.Op == kernel.Avg {
		return float64(result) / float64(p.Size)
	}
	return float64(result)
}

// cycle encodes as much of one period as length bytes need.
func (p pattern) cycle(length int, element func(i int) float64) []byte {
	var encoded []byte
	order := binary.NativeEndian
	for i := 0; i < period && len(encoded) < length; i++ {
		switch value := element(i); p.DType {
		case kernel.Float32:
			encoded = order.AppendUint32(encoded, math.Float32bits(float32(value)))
		case kernel.Float64:
			encoded = order.AppendUint64(encoded, math.Float64bits(value))
		case kernel.Float16:
			encoded = order.AppendUint16(encoded, kernel.Float32ToFloat16(float32(value)))
		case kernel.BFloat16:
			encoded = order.AppendUint16(encoded, kernel.Float32ToBFloat16(float32(value)))
		case kernel.Int8, kernel.Uint8:
			encoded = append(encoded, byte(value))
		case kernel.Int16:
			encoded = order.AppendUint16(encoded, uint16(value))
		case kernel.Int32:
			encoded = order.AppendUint32(encoded, uint32(value))
		case kernel.Int64:
			encoded = order.AppendUint64(encoded, uint64(value))
		}
	}
	return encoded
}

// fill writes the input, after it has set the output to something that no result holds.
func (p pattern) fill(in, out []byte) {
	if !p.InPlace() {
		tile(out, bytes.Repeat([]byte{0xFF}, period))
	}
	tile(in, p.cycle(len(in), func(i int) float64 { return float64(p.value(p.Rank, i)) }))
}

func tile(buffer, cycle []byte) {
	for len(buffer) > 0 {
		buffer = buffer[copy(buffer, cycle):]
	}
}

// expected is element i of the given piece of this rank's output.
func (p pattern) expected(piece, i int) float64 {
	mine := p.Rank*p.Piece + i
	switch p.Collective {
	case AllReduce, Reduce:
		return p.reduced(i)
	case ReduceScatter:
		return p.reduced(mine)
	case Broadcast:
		return float64(p.value(Root, i))
	case Scatter:
		return float64(p.value(Root, mine))
	case AllToAll:
		return float64(p.value(piece, mine))
	case SendReceive:
		return float64(p.value((p.Rank+p.Size-1)%p.Size, i))
	}
	return float64(p.value(piece, i))
}

func (p pattern) countWrong(out []byte) (wrong int64) {
	size := p.DType.Size()
	length := p.Piece * p.inFlight() * size
	for piece := 0; len(out) > 0; piece, out = piece+1, out[length:] {
		want := p.cycle(length, func(i int) float64 { return p.expected(piece, i) })
		for start := 0; start < length; start += len(want) {
			got := out[start:min(start+len(want), length)]
			if bytes.HasPrefix(want, got) {
				continue
			}
			for at := 0; at < len(got); at += size {
				if !bytes.Equal(got[at:at+size], want[at:at+size]) {
					wrong++
				}
			}
		}
	}
	return wrong
}
