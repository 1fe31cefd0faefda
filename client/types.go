package client

import (
	"unsafe"

	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/data/kernel"
)

// Float16 holds the bits of an IEEE 754 half.
type Float16 uint16

// NewFloat16 rounds to the nearest Float16.
func NewFloat16(value float32) Float16 { return Float16(kernel.Float32ToFloat16(value)) }

// Float32 is exact.
func (h Float16) Float32() float32 { return kernel.Float16ToFloat32(uint16(h)) }

// BFloat16 holds the upper 16 bits of a float32.
type BFloat16 uint16

// NewBFloat16 rounds to the nearest BFloat16.
func NewBFloat16(value float32) BFloat16 { return BFloat16(kernel.Float32ToBFloat16(value)) }

// Float32 is exact.
func (h BFloat16) Float32() float32 { return kernel.BFloat16ToFloat32(uint16(h)) }

// Element is a type that tensors can have.
type Element interface {
	~float32 | ~float64 | Float16 | BFloat16 | ~int8 | ~uint8 | ~int16 | ~int32 | ~int64
}

// Op is a reduction. Integers wrap round, and Min and Max pass on a NaN.
type Op uint8

const (
	// Sum adds.
	Sum = Op(kernel.Sum)
	// Prod multiplies.
	Prod = Op(kernel.Prod)
	// Min takes the least.
	Min = Op(kernel.Min)
	// Max takes the greatest.
	Max = Op(kernel.Max)
	// Avg divides the sum by the number of ranks that contributed. Integers round towards zero.
	Avg = Op(kernel.Avg)
	// And is bitwise, for integers only.
	And = Op(kernel.And)
	// Or is bitwise, for integers only.
	Or = Op(kernel.Or)
	// Xor is bitwise, for integers only.
	Xor = Op(kernel.Xor)
)

func (o Op) String() string { return kernel.Op(o).String() }

func dtypeOf[T Element]() kernel.DType { return kernel.DTypeOf[T, Float16, BFloat16]() }

func bytesOf[T Element](data []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(data))), len(data)*int(unsafe.Sizeof(*new(T))))
}

// Alloc returns zeroed elements in shared memory. The node's other ranks read such an input in place, which saves a
// reduction one copy, except in a group of two on one node. It stays valid, also after Close, until [Free].
func Alloc[T Element](c *Comm, count int) ([]T, error) {
	size := dtypeOf[T]().Size()
	if count < 0 || count*size/size != count {
		return nil, errs.Invalid("alloc", "cannot allocate %d elements", count)
	}
	memory, err := c.core().Alloc(count * size)
	if err != nil {
		return nil, err
	}
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(memory))), count), nil
}

// Free releases what Alloc returned. No call may be using it, and touching it afterwards crashes the program.
func Free[T Element](c *Comm, data []T) error { return c.core().Free(bytesOf(data[:cap(data)])) }
