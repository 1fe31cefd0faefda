package codec

// packing is the size of an element in bytes, and so the number of rows in a block. pack.go in package kernel has the format.
type packing int

// The exponents' row takes the vectors from 0 on.
const (
	row Vector = 4 + iota
	temp
	other
	top
	length
)

func vectorsPerRow(m Machine) Vector { return Vector(rowBytes / m.VectorBytes()) }

func (p packing) restWords() int { return (int(p) - 1) * rowBytes / 8 }

func (p packing) pack(m Machine) {
	last := 8 * p.restWords()
	for v := range vectorsPerRow(m) {
		at := int(v) * m.VectorBytes()
		m.Load(v, Src, last+at)
		p.rotate(m, v, 1)
		p.swapExponents(m, v, at)
	}
	largest(m, top)
	m.JumpIfAtLeast(top, 1, "dense")
	gather(m, Or, length, temp, int(p)*rowBytes, nil)
	m.Spread(Max8, length)
	m.JumpIfAtLeast(length, 1, "dense")
	m.Jump("header")

	m.Label("dense")
	for v := range vectorsPerRow(m) {
		m.Do(Sub8, v, top, v)
	}
	// The float of twice the largest offset plus one has the offset's width for its exponent.
	largest(m, length)
	m.Shift(Right, 4, length, length, 23)
	m.Do(Or, length, length, integer(m, 1))
	m.ToFloat(length)
	m.Shift(Right, 4, length, length, 23)
	m.Do(Sub32, length, length, integer(m, uint32(127-p.restWords())))
	transpose(m)
	for v := range vectorsPerRow(m) {
		m.Store(v, Dst, last+int(v)*m.VectorBytes())
	}

	m.Label("header")
	m.StoreLane(1, length, Side, 0)
	m.StoreLane(1, top, Side, 1)
	p.advance(m, Dst, Src)
}

func (p packing) unpack(m Machine) {
	last := 8 * p.restWords()
	m.LoadLane(1, length, Side, 0)
	m.JumpIfAtLeast(length, 1, "dense")
	for offset := 0; offset < int(p)*rowBytes; offset += m.VectorBytes() {
		m.Store(length, Dst, offset)
	}
	m.Jump("next")

	m.Label("dense")
	for v := range vectorsPerRow(m) {
		// The words beyond the block's length are the next block's.
		ends := make([]uint64, m.VectorBytes()/8)
		for i := range ends {
			ends[i] = inEachLane(1, uint64(p.restWords()+int(v)*len(ends)+i+1))
		}
		m.Do(Sub32, temp, length, m.Constant(ends...))
		m.Shift(Arithmetic, 4, temp, temp, 31)
		m.Load(v, Src, last+int(v)*m.VectorBytes())
		m.Do(AndNot, v, temp, v)
	}
	transpose(m)
	m.LoadLane(1, top, Side, 1)
	for v := range vectorsPerRow(m) {
		at := int(v) * m.VectorBytes()
		m.Do(Sub8, v, top, v)
		p.swapExponents(m, v, at)
		p.rotate(m, v, 8*int(p)-1)
		m.Store(v, Dst, last+at)
	}
	m.Label("next")
	p.advance(m, Src, Dst)
}

func (p packing) advance(m Machine, packed, plain Pointer) {
	m.AdvanceByWords(packed)
	m.Advance(plain, int(p)*rowBytes)
	m.Advance(Side, 2)
}

func (p packing) rotate(m Machine, v Vector, bits int) {
	m.Shift(Right, int(p), temp, v, 8*int(p)-bits)
	m.Shift(Left, int(p), v, v, bits)
	m.Do(Or, v, v, temp)
}

// swapExponents copies a part of all rows but the last, and swaps the exponents of row k with byte k of v's lanes.
func (p packing) swapExponents(m Machine, v Vector, at int) {
	for k := range int(p) - 1 {
		m.Load(row, Src, k*rowBytes+at)
		swapBits(m, row, v, 8*(int(p)-k)-9, m.Constant(inEachLane(int(p), 0xFF<<(8*k))))
		m.Store(row, Dst, k*rowBytes+at)
	}
}

// swapBits swaps the masked bits of low with those that stand some bits higher in high.
func swapBits(m Machine, high, low Vector, bits int, mask Vector) {
	m.Shift(Right, 8, temp, high, bits)
	m.Do(Xor, temp, temp, low)
	m.Do(And, temp, temp, mask)
	m.Do(Xor, low, low, temp)
	m.Shift(Left, 8, temp, temp, bits)
	m.Do(Xor, high, high, temp)
}

// largest fills a vector with the largest byte of the exponents' row.
func largest(m Machine, to Vector) {
	m.Copy(to, 0)
	for v := Vector(1); v < vectorsPerRow(m); v++ {
		m.Do(Max8, to, to, v)
	}
	m.Spread(Max8, to)
}

// transpose moves bit j of each byte of word i to bit i of that byte of word j.
func transpose(m Machine) {
	words := m.VectorBytes() / 8
	for stage, bits := range []uint64{0x55, 0x33, 0x0F} {
		distance, mask := 1<<stage, inEachLane(1, bits)
		for v := range vectorsPerRow(m) {
			if apart := Vector(distance / words); apart == 0 {
				swapWithin(m, v, distance, mask)
			} else if v&apart == 0 {
				swapBits(m, v, v+apart, distance, m.Constant(mask))
			}
		}
	}
}

// swapWithin is swapBits between the words of one vector.
func swapWithin(m Machine, v Vector, distance int, mask uint64) {
	masks := make([]uint64, 2*distance)
	for i := range distance {
		masks[i] = mask
	}
	m.Exchange(other, v, distance)
	m.Shift(Right, 8, temp, v, distance)
	m.Do(Xor, temp, temp, other)
	m.Do(And, temp, temp, m.Constant(masks...))
	m.Exchange(other, temp, distance)
	m.Shift(Left, 8, temp, temp, distance)
	m.Do(Xor, v, v, other)
	m.Do(Xor, v, v, temp)
}
