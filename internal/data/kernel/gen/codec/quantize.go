package codec

import "math"

// quantize.go in package kernel has the format, and the same steps for one element at a time.

const (
	scaleBytes, plainBytes = 4, 4 * rowBytes
	// rounder leaves, once added, the nearest integer in a float's lowest bits.
	rounder = 3 << 22
)

// A column has a vector from each of a block's four rows. Row k uses the vectors values+k and spares+k.
const (
	values Vector = 4 * iota
	spares
	scale
	inverse, ratio, merged, spare = scale + 1, scale + 2, scale + 3, spares
)

func quantize(m Machine, carries bool) {
	gather(m, Max32, scale, spare, plainBytes, func(v Vector) { m.Do(And, v, v, integer(m, math.MaxInt32)) })
	m.Spread(Max32, scale)
	m.JumpIfAtLeast(scale, math.Float32bits(float32(math.Inf(1))), Stop)
	const least = 0x1p-100
	m.Do(Sub32, spare, scale, float(m, least))
	m.Shift(Arithmetic, 4, spare, spare, 31)
	m.Do(Max32, scale, scale, float(m, least))
	m.Do(Mul, scale, scale, float(m, 1.0/127))
	m.Copy(inverse, float(m, 1))
	m.Do(Div, inverse, inverse, scale)
	m.Do(AndNot, scale, spare, scale)
	m.Do(AndNot, inverse, spare, inverse)
	m.StoreLane(4, scale, Dst, 0)
	if carries {
		m.LoadLane(4, ratio, Side, 0)
		m.Do(Mul, ratio, ratio, inverse)
		m.Do(Mul, ratio, ratio, float(m, 1.0/254))
		m.Do(Min, ratio, ratio, float(m, 1))
		m.StoreLane(4, scale, Side, 0)
	}
	for at := 0; at < rowBytes; at += m.VectorBytes() {
		quantizeColumn(m, at, carries)
	}
	m.Advance(Src, plainBytes)
	m.Advance(Dst, scaleBytes+rowBytes)
	if carries {
		m.Advance(Side, scaleBytes+rowBytes)
	}
}

// quantizeColumn takes each step for all rows at once, since the steps of one row wait for each other.
func quantizeColumn(m Machine, at int, carries bool) {
	each := func(op Op, to, from Vector, operand Vector) {
		for k := range Vector(4) {
			m.Do(op, to+k, from+k, operand)
		}
	}
	combine := func(op Op) {
		for k := range Vector(4) {
			m.Do(op, values+k, values+k, spares+k)
		}
	}
	clamp := func(rows Vector, limit float32) {
		each(Min, rows, rows, float(m, limit))
		each(Max, rows, rows, float(m, -limit))
	}
	for k := range 4 {
		m.Load(values+Vector(k), Src, k*rowBytes+at)
	}
	each(Mul, values, values, inverse)
	if carries {
		loadBytes(m, spares, Side, at)
		each(Mul, spares, spares, ratio)
		clamp(spares, 1)
		combine(Add)
		clamp(values, 127)
	}
	each(Add, spares, values, float(m, rounder))
	storeBytes(m, spares, Dst, at)
	if carries {
		each(Sub, spares, spares, float(m, rounder))
		combine(Sub)
		each(Mul, values, values, float(m, 254))
		each(Add, values, values, float(m, rounder))
		storeBytes(m, values, Side, at)
	}
}

func dequantize(m Machine) {
	m.LoadLane(4, scale, Src, 0)
	m.JumpIfAtLeast(scale, 1<<31, Stop)
	for at := 0; at < rowBytes; at += m.VectorBytes() {
		loadBytes(m, values, Src, at)
		for k := range Vector(4) {
			m.Do(Mul, values+k, values+k, scale)
			m.Store(values+k, Dst, int(k)*rowBytes+at)
		}
	}
	m.Advance(Src, scaleBytes+rowBytes)
	m.Advance(Dst, plainBytes)
}

// loadBytes gives row k the signed byte k of each lane, as a float.
func loadBytes(m Machine, rows Vector, from Pointer, at int) {
	m.Load(rows+3, from, scaleBytes+at)
	for k := range Vector(4) {
		if k < 3 {
			m.Shift(Left, 4, rows+k, rows+3, 24-8*int(k))
		}
		m.Shift(Arithmetic, 4, rows+k, rows+k, 24)
		m.ToFloat(rows + k)
	}
}

// storeBytes joins the lowest bytes of the rows' lanes. It takes the vector of the scale, which has been stored by then.
func storeBytes(m Machine, rows Vector, to Pointer, at int) {
	m.Do(And, merged, rows, integer(m, 0xFF))
	for k := Vector(1); k < 4; k++ {
		m.Shift(Left, 4, scale, rows+k, 8*int(k))
		if k < 3 {
			m.Do(And, scale, scale, integer(m, 0xFF<<(8*k)))
		}
		m.Do(Or, merged, merged, scale)
	}
	m.Store(merged, to, scaleBytes+at)
}
