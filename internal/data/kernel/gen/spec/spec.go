// Package spec lists the kernels that both generators write.
package spec

// Type is an element type, named as in package kernel.
type Type struct {
	Name string
	Size int
}

// The element types.
var (
	Float32  = Type{"Float32", 4}
	Float64  = Type{"Float64", 8}
	Float16  = Type{"Float16", 2}
	BFloat16 = Type{"BFloat16", 2}
	Int8     = Type{"Int8", 1}
	Uint8    = Type{"Uint8", 1}
	Int16    = Type{"Int16", 2}
	Int32    = Type{"Int32", 4}
	Int64    = Type{"Int64", 8}
)

// IsHalf reports whether t is accumulated in float32.
func (t Type) IsHalf() bool { return t == Float16 || t == BFloat16 }

// Op is an operation and its value in package kernel.
type Op struct {
	Name string
	Code uint8
}

// The operations. Avg reaches a kernel as Sum with a divisor.
var (
	Sum  = Op{"sum", 1}
	Prod = Op{"prod", 2}
	Min  = Op{"min", 3}
	Max  = Op{"max", 4}
	And  = Op{"and", 6}
	Or   = Op{"or", 7}
	Xor  = Op{"xor", 8}
)

// The one NaN that kernels produce.
const (
	NaN32 = 0x7FC0_0000
	NaN64 = 0x7FF8_0000_0000_0000
)

// SliceHeaderSize is the stride of a [][]byte.
const SliceHeaderSize = 24

// Kernel is one assembly function. It chooses its operation by a branch in each block,
// which predicts perfectly and lets all operations share their loads and stores.
type Kernel struct{ In, Out Type }

// Kernels returns every kernel.
func Kernels() []Kernel {
	kernels := []Kernel{{Float16, Float32}, {BFloat16, Float32}, {Float32, Float16}, {Float32, BFloat16}}
	for _, t := range []Type{Float32, Float64, Float16, BFloat16, Int8, Uint8, Int16, Int32, Int64} {
		kernels = append(kernels, Kernel{t, t})
	}
	return kernels
}

// Name returns the name of the Go declaration.
func (k Kernel) Name() string {
	if k.In == k.Out {
		return "fold" + k.In.Name
	}
	return "fold" + k.In.Name + "To" + k.Out.Name
}

// Lane returns the type in which the kernel accumulates.
func (k Kernel) Lane() Type {
	if k.In.IsHalf() {
		return Float32
	}
	return k.In
}

// IsFloat reports whether the kernel divides and replaces NaNs.
func (k Kernel) IsFloat() bool { return k.Lane() == Float32 || k.Lane() == Float64 }

// Ops returns the kernel's operations, Sum first. Bitwise ones treat every type as bytes.
func (k Kernel) Ops() []Op {
	if k.In == Uint8 {
		return []Op{Sum, Prod, Min, Max, And, Or, Xor}
	}
	return []Op{Sum, Prod, Min, Max}
}
