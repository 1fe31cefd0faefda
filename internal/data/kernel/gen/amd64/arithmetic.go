package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"

	"github.com/ringd/ringd/internal/data/kernel/gen/spec"
)

type instruction func(...operand.Op)

const unordered = 3 // the comparison that is true where either side is NaN

// direct returns the one instruction that does op, or nil if it takes several.
func (l loop) direct(op spec.Op) instruction {
	return map[spec.Type]map[spec.Op]instruction{
		spec.Float32: {spec.Sum: build.VADDPS, spec.Prod: build.VMULPS},
		spec.Float64: {spec.Sum: build.VADDPD, spec.Prod: build.VMULPD},
		spec.Int8:    {spec.Sum: build.VPADDB, spec.Min: build.VPMINSB, spec.Max: build.VPMAXSB},
		spec.Uint8: {
			spec.Sum: build.VPADDB, spec.Min: build.VPMINUB, spec.Max: build.VPMAXUB,
			spec.And: ternary(build.VPAND), spec.Or: ternary(build.VPOR), spec.Xor: ternary(build.VPXOR),
		},
		spec.Int16: {spec.Sum: build.VPADDW, spec.Prod: build.VPMULLW, spec.Min: build.VPMINSW, spec.Max: build.VPMAXSW},
		spec.Int32: {spec.Sum: build.VPADDD, spec.Prod: build.VPMULLD, spec.Min: build.VPMINSD, spec.Max: build.VPMAXSD},
		spec.Int64: {spec.Sum: build.VPADDQ},
	}[l.Lane()][op]
}

func ternary(emit func(a, b, c operand.Op)) instruction {
	return func(operands ...operand.Op) { emit(operands[0], operands[1], operands[2]) }
}

func (l loop) isOneInstruction(op spec.Op) bool { return l.direct(op) != nil }

// byPrecision picks the form of a float instruction that suits the lanes.
func (l loop) byPrecision(single, double instruction) instruction {
	if l.Lane() == spec.Float64 {
		return double
	}
	return single
}

// combine sets acc = acc op input. It may overwrite input.
func (l loop) combine(op spec.Op, input, acc operand.Op) {
	temp, temp2 := l.vec(tempVec), l.vec(temp2Vec)
	switch {
	case l.isOneInstruction(op):
		l.direct(op)(input, acc, acc)
	case l.IsFloat() && op == spec.Min:
		// For a NaN or two zeros, x86 returns whichever operand came second. Both orders,
		// ORed together, keep the NaN and prefer -0.
		minimum := l.byPrecision(build.VMINPS, build.VMINPD)
		minimum(acc, input, temp)
		minimum(input, acc, acc)
		build.VORPS(temp, acc, acc)
	case l.IsFloat():
		// AND prefers +0 but loses the NaN, which the comparison's all-ones puts back.
		maximum := l.byPrecision(build.VMAXPS, build.VMAXPD)
		l.byPrecision(build.VCMPPS, build.VCMPPD)(operand.U8(unordered), input, acc, temp2)
		maximum(acc, input, temp)
		maximum(input, acc, acc)
		build.VANDPS(temp, acc, acc)
		build.VORPS(temp2, acc, acc)
	case op == spec.Min:
		build.VPCMPGTQ(input, acc, temp)
		build.VBLENDVPD(temp, input, acc, acc)
	case op == spec.Max:
		build.VPCMPGTQ(acc, input, temp)
		build.VBLENDVPD(temp, input, acc, acc)
	case l.In == spec.Int64: // low*low + (low*high + high*low)<<32
		build.VPSRLQ(operand.U8(32), acc, temp)
		build.VPSRLQ(operand.U8(32), input, temp2)
		build.VPMULUDQ(input, temp, temp)
		build.VPMULUDQ(acc, temp2, temp2)
		build.VPMULUDQ(input, acc, acc)
		build.VPADDQ(temp2, temp, temp)
		build.VPSLLQ(operand.U8(32), temp, temp)
		build.VPADDQ(temp, acc, acc)
	default: // bytes are multiplied in 16-bit lanes, the even ones and then the odd
		build.VPMULLW(input, acc, temp)
		build.VPSLLW(operand.U8(8), temp, temp)
		build.VPSRLW(operand.U8(8), temp, temp)
		build.VPSRLW(operand.U8(8), acc, acc)
		build.VPSRLW(operand.U8(8), input, input)
		build.VPMULLW(input, acc, acc)
		build.VPSLLW(operand.U8(8), acc, acc)
		build.VPOR(temp, acc, acc)
	}
}

func (l loop) loadDivisor() {
	build.CMPQ(divisor, operand.U8(1))
	build.JLE(l.ref("block"))
	l.byPrecision(ternary(build.VCVTSI2SSQ), ternary(build.VCVTSI2SDQ))(divisor, xmm(divisorVec), xmm(divisorVec))
	l.byPrecision(build.VBROADCASTSS, build.VBROADCASTSD)(xmm(divisorVec), l.vec(divisorVec))
}

func (l loop) divide() {
	build.CMPQ(divisor, operand.U8(1))
	build.JLE(l.ref("divided"))
	for acc := range l.vectors {
		l.byPrecision(build.VDIVPS, build.VDIVPD)(l.vec(divisorVec), l.vec(acc), l.vec(acc))
	}
	l.label("divided")
}

// replaceNaNs puts the one NaN in place of any other. Blocks without one only pay for the search.
func (l loop) replaceNaNs() {
	compare, mask := l.byPrecision(build.VCMPPS, build.VCMPPD), l.vec(tempVec)
	l.skipUnlessNaN(l.ref("store"))
	if l.Lane() == spec.Float64 {
		build.MOVQ(operand.U64(spec.NaN64), scratch)
		build.VMOVQ(scratch, xmm(nanVec))
		build.VPBROADCASTQ(xmm(nanVec), l.vec(nanVec))
	} else {
		l.broadcast(spec.NaN32, nanVec)
	}
	for acc := range l.vectors {
		value := l.vec(acc)
		if l.zmm {
			compare(operand.U8(unordered), value, value, maskReg)
			build.VMOVAPS(l.vec(nanVec), maskReg, value)
		} else {
			compare(operand.U8(unordered), value, value, mask)
			build.VBLENDVPS(mask, l.vec(nanVec), value, value)
		}
	}
	l.label("store")
}

// skipUnlessNaN looks at two accumulators with each comparison.
func (l loop) skipUnlessNaN(target operand.LabelRef) {
	compare := l.byPrecision(build.VCMPPS, build.VCMPPD)
	var found, more operand.Op = l.vec(tempVec), l.vec(temp2Vec)
	merge := instruction(build.VORPS)
	if l.zmm {
		found, more, merge = maskReg, mask2Reg, ternary(build.KORW)
	}
	compare(operand.U8(unordered), l.vec(0), l.vec(min(1, l.vectors-1)), found)
	for acc := 2; acc < l.vectors; acc += 2 {
		compare(operand.U8(unordered), l.vec(acc), l.vec(acc+1), more)
		merge(more, found, found)
	}
	if l.zmm {
		build.KORTESTW(found, found)
	} else {
		build.VTESTPS(found, found)
	}
	build.JZ(target)
}
