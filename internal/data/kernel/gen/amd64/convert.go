package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/ringd/ringd/internal/data/kernel/gen/spec"
)

// paired loops split a full vector of bfloat16 into its even and its odd elements, in two
// accumulators. That takes a shift and a mask, and no shuffle on the way in or out.
func (l loop) paired() bool { return l.In == spec.BFloat16 && l.Out == spec.BFloat16 && l.vectors > 1 }

func (l loop) loadConstants() {
	switch {
	case l.paired():
		l.broadcast(0xFFFF_0000, highMaskVec)
		l.broadcast(0x0001_0001, oneVec)
		if l.zmm {
			l.broadcast(0x8000_8000, biasVec)
		} else {
			l.broadcast(0x7FFE_7FFE, biasVec)
		}
	case l.Out == spec.BFloat16:
		l.broadcast(0x7FFF, biasVec)
	}
	if l.IsFloat() {
		l.loadDivisor()
	}
}

func (l loop) broadcast(value uint32, into int) {
	build.MOVL(operand.U32(value), scratch.As32())
	build.VMOVD(scratch.As32(), xmm(into))
	build.VPBROADCASTD(xmm(into), l.vec(into))
}

func (l loop) address(acc int) operand.Mem {
	return operand.Mem{Base: source, Disp: acc * l.lanes() * l.In.Size}
}

// input returns the source's elements for one accumulator: in memory if op can read them there.
func (l loop) input(op spec.Op, acc int) operand.Op {
	if !l.single && !l.In.IsHalf() && l.isOneInstruction(op) {
		return l.address(acc)
	}
	l.load(acc, inputVec)
	return l.vec(inputVec)
}

// load reads the source's elements for one accumulator into a vector, widening half types.
func (l loop) load(acc, into int) {
	var from operand.Op = l.address(acc)
	if l.single {
		loadElement(l.In.Size, from, xmm(into))
		from = xmm(into)
	}
	switch to := l.vec(into); {
	case l.paired() && acc%2 == 0:
		build.VMOVUPS(from, l.vec(tempVec))
		build.VPSLLD(operand.U8(16), l.vec(tempVec), to)
	case l.paired() && l.zmm:
		build.VPANDD(l.vec(highMaskVec), l.vec(tempVec), to)
	case l.paired():
		build.VPAND(l.vec(highMaskVec), l.vec(tempVec), to)
	case l.In == spec.BFloat16:
		if !l.single {
			build.VPMOVZXWD(from, to)
		}
		build.VPSLLD(operand.U8(16), to, to)
	case l.In == spec.Float16:
		build.VCVTPH2PS(from, to)
	case !l.single:
		build.VMOVUPS(from, to)
	}
}

func loadElement(size int, from, to operand.Op) {
	switch size {
	case 1:
		build.MOVBLZX(from, scratch.As32())
		build.VMOVD(scratch.As32(), to)
	case 2:
		build.MOVWLZX(from, scratch.As32())
		build.VMOVD(scratch.As32(), to)
	case 4:
		build.VMOVD(from, to)
	case 8:
		build.VMOVQ(from, to)
	}
}

// narrow rounds the accumulators to the output type and returns the registers to store, in order.
func (l loop) narrow() (results []reg.Register) {
	const nearestEven = 0
	for acc := range l.vectors {
		switch {
		case l.paired():
			if acc%2 == 1 {
				l.roundPair(l.vec(acc-1), l.vec(acc))
				results = append(results, l.vec(acc-1))
			}
		case l.Out == spec.BFloat16:
			l.roundToBFloat16(acc)
			results = append(results, xmm(acc))
		case l.Out == spec.Float16:
			build.VCVTPS2PH(operand.U8(nearestEven), l.vec(acc), l.halfVec(acc))
			results = append(results, l.halfVec(acc))
		default:
			results = append(results, l.vec(acc))
		}
	}
	return results
}

// roundToBFloat16 adds 0x7FFF and the lowest bit that stays, then packs the upper halves.
// VCVTNEPS2BF16 is no substitute: it flushes subnormals.
func (l loop) roundToBFloat16(acc int) {
	value, lowestBit := l.vec(acc), l.vec(tempVec)
	build.VPSLLD(operand.U8(15), value, lowestBit)
	build.VPSRLD(operand.U8(31), lowestBit, lowestBit)
	build.VPADDD(l.vec(biasVec), value, value)
	build.VPADDD(lowestBit, value, value)
	build.VPSRLD(operand.U8(16), value, value)
	if !l.single {
		build.VEXTRACTI128(operand.U8(1), value, xmm(tempVec))
		build.VPACKUSDW(xmm(tempVec), xmm(acc), xmm(acc))
	}
}

// roundPair interleaves two accumulators as bfloat16, into even. It gathers the kept and the
// dropped halves in 16-bit lanes, and rounds up where dropped | kept&1 exceeds 0x8000.
func (l loop) roundPair(even, odd reg.Register) {
	const (
		oddWords = 0xAA
		pick     = 0xD8 // ternary logic: c ? b : a
		orAnd    = 0xF8 // ternary logic: a | b&c
	)
	kept, dropped, temp := l.vec(tempVec), even, l.vec(temp2Vec)
	build.VPSRLD(operand.U8(16), even, kept)
	build.VPSLLD(operand.U8(16), odd, temp)
	if l.zmm {
		build.VPTERNLOGD(operand.U8(pick), l.vec(highMaskVec), odd, kept)
		build.VPTERNLOGD(operand.U8(pick), l.vec(highMaskVec), temp, dropped)
		build.VPTERNLOGD(operand.U8(orAnd), l.vec(oneVec), kept, dropped)
		build.VPSUBUSW(l.vec(biasVec), dropped, dropped)
		build.VPMINUW(l.vec(oneVec), dropped, dropped)
	} else {
		build.VPBLENDW(operand.U8(oddWords), odd, kept, kept)
		build.VPBLENDW(operand.U8(oddWords), temp, dropped, dropped)
		build.VPAND(l.vec(oneVec), kept, temp)
		build.VPOR(temp, dropped, dropped)
		build.VPAVGW(l.vec(biasVec), dropped, dropped) // the top bit is the carry of dropped + 0x7FFF
		build.VPSRLW(operand.U8(15), dropped, dropped)
	}
	build.VPADDW(kept, dropped, even)
}

func (l loop) store(base reg.Register, results []reg.Register) {
	to := operand.Mem{Base: base, Index: index, Scale: uint8(l.Out.Size)}
	if l.single {
		storeElement(l.Out.Size, xmm(0), to)
		return
	}
	for _, result := range results {
		build.VMOVUPS(result, to)
		to = to.Offset(int(result.Size()))
	}
}

func storeElement(size int, from, to operand.Op) {
	switch size {
	case 1:
		build.VPEXTRB(operand.U8(0), from, to)
	case 2:
		build.VPEXTRW(operand.U8(0), from, to)
	case 4:
		build.VMOVD(from, to)
	case 8:
		build.VMOVQ(from, to)
	}
}
