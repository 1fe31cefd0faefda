package kernel

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// DType is the type of a buffer's elements. Elements are in the machine's byte order.
type DType uint8

// The element types.
const (
	Float32 DType = iota + 1
	Float64
	Float16
	BFloat16
	Int8
	Uint8
	Int16
	Int32
	Int64
)

var (
	dtypeNames = []string{"float32", "float64", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64"}
	dtypeSizes = [256]uint8{
		Float32: 4, Float64: 8, Float16: 2, BFloat16: 2, Int8: 1, Uint8: 1, Int16: 2, Int32: 4, Int64: 8,
	}
)

// Size returns the bytes in one element, or 0 if t is unknown.
func (t DType) Size() int { return int(dtypeSizes[t]) }

// IsHalf reports whether t is Float16 or BFloat16.
func (t DType) IsHalf() bool { return t == Float16 || t == BFloat16 }

// IsFloat reports whether t is a floating-point type.
func (t DType) IsFloat() bool { return t >= Float32 && t <= BFloat16 }

func (t DType) String() string {
	if t.Size() == 0 {
		return fmt.Sprintf("dtype(%d)", uint8(t))
	}
	return dtypeNames[t-Float32]
}

// ParseDType is the inverse of DType.String.
func ParseDType(name string) (DType, error) {
	if i := slices.Index(dtypeNames, name); i >= 0 {
		return Float32 + DType(i), nil
	}
	return 0, fmt.Errorf("unknown element type %.40q; use one of %s", name, strings.Join(dtypeNames, ", "))
}

// Op is the way two elements combine.
type Op uint8

// The operations. And, Or and Xor are bitwise and need an integer type.
const (
	Sum Op = iota + 1
	Prod
	Min
	Max
	Avg
	And
	Or
	Xor
)

var opNames = []string{"sum", "prod", "min", "max", "avg", "and", "or", "xor"}

func (op Op) isKnown() bool { return op >= Sum && op <= Xor }

func (op Op) isBitwise() bool { return op >= And && op <= Xor }

func (op Op) String() string {
	if !op.isKnown() {
		return fmt.Sprintf("op(%d)", uint8(op))
	}
	return opNames[op-Sum]
}

// ParseOp is the inverse of Op.String.
func ParseOp(name string) (Op, error) {
	if i := slices.Index(opNames, name); i >= 0 {
		return Sum + Op(i), nil
	}
	return 0, fmt.Errorf("unknown operation %.40q; use one of %s", name, strings.Join(opNames, ", "))
}

// Check says why op cannot be applied to elements of type t, or returns nil if it can.
func Check(t DType, op Op) error {
	switch {
	case t.Size() == 0:
		return fmt.Errorf("unknown element type %d; use one of %s", uint8(t), strings.Join(dtypeNames, ", "))
	case !op.isKnown():
		return fmt.Errorf("unknown operation %d; use one of %s", uint8(op), strings.Join(opNames, ", "))
	case op.isBitwise() && t.IsFloat():
		return fmt.Errorf("bitwise %q is not defined for %s; use an integer type", op, t)
	}
	return nil
}

var dtypeOfKind = [...]DType{reflect.Float32: Float32, reflect.Float64: Float64, reflect.Int8: Int8, reflect.Uint8: Uint8,
	reflect.Int16: Int16, reflect.Int32: Int32, reflect.Int64: Int64}

// DTypeOf gives the type of a Go element, where Half and BHalf are the Go types of the two half floats.
func DTypeOf[T, Half, BHalf any]() DType {
	switch any((*T)(nil)).(type) {
	case *float32:
		return Float32
	case *Half:
		return Float16
	case *BHalf:
		return BFloat16
	}
	return dtypeOfKind[reflect.TypeFor[T]().Kind()]
}
