package main

import "github.com/ringd/ringd/internal/data/kernel/gen/spec"

func loadFloatConstants(a *assembly, k spec.Kernel) {
	broadcast := func(value uint64, into int, arrangement string) {
		a.emit("MOVD $%#x, R10", value)
		a.emit("VDUP R10, V%d.%s", into, arrangement)
	}
	a.emit("MOVD divisor+56(FP), R6")
	if k.In == spec.Float64 {
		a.emit("SCVTFD R6, F%d", divisorVec)
		a.emit("VDUP V%d.D[0], V%[1]d.D2", divisorVec)
		broadcast(spec.NaN64, nanVec, "D2")
		return
	}
	a.emit("SCVTFS R6, F%d", divisorVec)
	a.emit("VDUP V%d.S[0], V%[1]d.S4", divisorVec)
	broadcast(spec.NaN32, nanVec, "S4")
	if k.Out == spec.BFloat16 {
		broadcast(0x1_0000, keptBitVec, "S4")
		broadcast(0x7FFF, biasVec, "S4")
	}
}

// widen turns the packed half types into float32, in the vectors from first on.
func (l loop) widen(first int) {
	for i := range l.vectors {
		switch l.In {
		case spec.Float16:
			l.vector(fcvtl.half(i%2), first+i, packedVec+i/2)
		case spec.BFloat16:
			l.vector(shll.half(i%2), first+i, packedVec+i/2)
		}
	}
}

func (l loop) combine(op spec.Op, acc, input int) {
	opcodes := map[spec.Op]opcode{spec.Sum: add, spec.Prod: mul, spec.Min: smin, spec.Max: smax}
	switch {
	case l.IsFloat(): // fmin and fmax propagate NaN and put -0 below +0
		opcodes = map[spec.Op]opcode{spec.Sum: fadd, spec.Prod: fmul, spec.Min: fmin, spec.Max: fmax}
	case l.In == spec.Uint8:
		opcodes = map[spec.Op]opcode{
			spec.Sum: add, spec.Prod: mul, spec.Min: umin, spec.Max: umax, spec.And: and, spec.Or: orr, spec.Xor: eor,
		}
	case l.In == spec.Int64 && op != spec.Sum:
		l.combineInt64(op, acc, input)
		return
	}
	l.vector(opcodes[op].sized(l.Lane()), acc, acc, input)
}

// combineInt64 stands in for the 64-bit instructions that NEON lacks.
func (l loop) combineInt64(op spec.Op, acc, input int) {
	if op == spec.Prod {
		for lane := range min(2, l.elements()) {
			l.emit("VMOV V%d.D[%d], R10", acc, lane)
			l.emit("VMOV V%d.D[%d], R11", input, lane)
			l.emit("MUL R11, R10")
			l.emit("VMOV R10, V%d.D[%d]", acc, lane)
		}
		return
	}
	l.vector(cmgt.sized(spec.Int64), tempVec, acc, input)
	if op == spec.Min {
		l.vector(bit, acc, input, tempVec)
	} else {
		l.vector(bif, acc, input, tempVec)
	}
}

// finishFloats divides, and puts the one NaN in place of any other.
func (l loop) finishFloats() {
	l.emit("CMP $1, R6")
	l.branch("BLE", "divided")
	for acc := range l.vectors {
		l.vector(fdiv.sized(l.Lane()), acc, acc, divisorVec)
	}
	l.label("divided")
	for acc := range l.vectors {
		l.vector(fcmeq.sized(l.Lane()), tempVec, acc, acc)
		l.vector(bif, acc, nanVec, tempVec)
	}
}

// narrow rounds the accumulators to the output type and returns the first vector to store.
func (l loop) narrow() int {
	if !l.Out.IsHalf() {
		return 0
	}
	for acc := range l.vectors {
		if l.Out == spec.Float16 {
			l.vector(fcvtn.half(acc%2), packedVec+acc/2, acc)
			continue
		}
		// Add the lowest bit that stays (the test gives -1) and 0x7FFF, and keep the upper half.
		l.vector(cmtst.sized(spec.Int32), tempVec, acc, keptBitVec)
		l.vector(sub.sized(spec.Int32), acc, acc, tempVec)
		l.vector(addhn.half(acc%2), packedVec+acc/2, acc, biasVec)
	}
	return packedVec
}
