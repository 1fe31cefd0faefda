package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/ringd/ringd/internal/data/kernel/gen/spec"
)

const (
	setAVX512        = 3    // instructionSet in package kernel
	prefetchDistance = 1024 // bytes ahead in each source
)

// Registers are assigned by hand, as avo's allocator may pick vectors that AVX2 lacks.
var (
	dstReg, dst2Reg   = reg.RDI, reg.RSI
	srcsReg, srcsEnd  = reg.R8, reg.R9 // bounds of the slice headers
	remaining, index  = reg.RCX, reg.RDX
	opReg, divisor    = reg.R10B, reg.R11
	header, source    = reg.RBX, reg.R12 // the source being folded
	scratch           = reg.RAX
	maskReg, mask2Reg = reg.K1, reg.K2
)

// Vectors 0 to 7 are accumulators.
const (
	inputVec = 8 + iota
	tempVec
	temp2Vec
	divisorVec
	nanVec
	highMaskVec // the upper half of each 32-bit lane
	oneVec
	biasVec
)

// A loop folds one block of elements per turn: it reads the block from every source into
// the accumulators, and only then stores it.
type loop struct {
	spec.Kernel
	name    string
	ops     []spec.Op
	vectors int  // accumulators
	zmm     bool // 512-bit vectors instead of 256
	single  bool // one element, in the lowest lane
}

func writeKernel(k spec.Kernel) {
	build.TEXT(k.Name(), build.NOSPLIT, "func(dst, dst2 *byte, srcs [][]byte, count int, op, set uint8, divisor int)")
	build.Load(build.Param("dst"), dstReg)
	build.Load(build.Param("dst2"), dst2Reg)
	build.Load(build.Param("srcs").Base(), srcsReg)
	build.Load(build.Param("srcs").Len(), srcsEnd)
	build.Load(build.Param("count"), remaining)
	build.Load(build.Param("op"), opReg)
	build.IMUL3Q(operand.U8(spec.SliceHeaderSize), srcsEnd, srcsEnd)
	build.ADDQ(srcsReg, srcsEnd)
	build.XORQ(index, index)
	if k.IsFloat() {
		build.Load(build.Param("divisor"), divisor)
	}

	unrolled := loop{Kernel: k, name: "unrolled", ops: k.Ops(), vectors: 8}
	switch {
	case !k.IsFloat():
		unrolled.vectors = 4
	case k.In.IsHalf() || k.Out.IsHalf():
		unrolled.ops = []spec.Op{spec.Sum} // the others are rare, and would treble the code
	}
	if k.In.IsHalf() && k.In == k.Out {
		loop{Kernel: k, name: "wide", ops: unrolled.ops, vectors: 8, zmm: true}.write()
	}
	unrolled.write()
	loop{Kernel: k, name: "vector", ops: k.Ops(), vectors: 1}.write()
	loop{Kernel: k, name: "element", ops: k.Ops(), vectors: 1, single: true}.write()
	build.VZEROUPPER()
	build.RET()
}

func (l loop) write() {
	block := operand.U32(l.vectors * l.lanes())
	build.CMPQ(remaining, block)
	build.JB(l.ref("done"))
	if l.zmm {
		build.CMPB(build.Load(build.Param("set"), scratch.As8()), operand.U8(setAVX512))
		build.JNE(l.ref("done"))
	}
	if len(l.ops) == 1 {
		build.CMPB(opReg, operand.U8(l.ops[0].Code))
		build.JNE(l.ref("done"))
	}
	l.loadConstants()

	l.label("block")
	build.MOVQ(srcsReg, header)
	l.openSource()
	for acc := range l.vectors {
		l.load(acc, acc)
	}
	build.CMPQ(header, srcsEnd)
	build.JEQ(l.ref("finish"))
	l.foldSources()

	l.label("finish")
	if l.IsFloat() {
		l.divide()
		l.replaceNaNs()
	}
	results := l.narrow()
	l.store(dstReg, results)
	build.TESTQ(dst2Reg, dst2Reg)
	build.JZ(l.ref("next"))
	l.store(dst2Reg, results)
	l.label("next")
	build.ADDQ(block, index)
	build.SUBQ(block, remaining)
	build.CMPQ(remaining, block)
	build.JAE(l.ref("block"))
	l.label("done")
}

// foldSources writes one inner loop per operation. Sum comes last, to fall through to the finish.
func (l loop) foldSources() {
	for i := len(l.ops) - 1; i >= 0; i-- {
		op := l.ops[i]
		if i > 0 && i == len(l.ops)-1 {
			for _, other := range l.ops[:i] {
				build.CMPB(opReg, operand.U8(other.Code))
				build.JEQ(l.ref(other.Name))
			}
		}
		l.label(op.Name)
		l.openSource()
		for acc := range l.vectors {
			l.combine(op, l.input(op, acc), l.vec(acc))
		}
		build.CMPQ(header, srcsEnd)
		build.JNE(l.ref(op.Name))
		if i > 0 {
			build.JMP(l.ref("finish"))
		}
	}
}

// openSource points source at this block of the next source.
func (l loop) openSource() {
	build.MOVQ(operand.Mem{Base: header}, source)
	build.ADDQ(operand.U8(spec.SliceHeaderSize), header)
	build.LEAQ(operand.Mem{Base: source, Index: index, Scale: uint8(l.In.Size)}, source)
	if l.vectors > 1 {
		for line := 0; line < l.vectors*l.lanes()*l.In.Size; line += cacheLine {
			build.PREFETCHT0(operand.Mem{Base: source, Disp: prefetchDistance + line})
		}
	}
}

// lanes returns the elements in one accumulator.
func (l loop) lanes() int {
	switch {
	case l.single:
		return 1
	case l.zmm:
		return 64 / l.Lane().Size
	}
	return 32 / l.Lane().Size
}

func (l loop) vec(number int) reg.Register {
	if l.zmm {
		return vector(number, reg.S512)
	}
	return vector(number, reg.S256)
}

// halfVec returns the lower half of vec(number).
func (l loop) halfVec(number int) reg.Register {
	if l.zmm {
		return vector(number, reg.S256)
	}
	return xmm(number)
}

func xmm(number int) reg.Register { return vector(number, reg.S128) }

func vector(number int, width reg.Spec) reg.Register {
	return reg.Vector.Lookup(reg.Index(number), width)
}

func (l loop) label(name string) { build.Label(string(l.ref(name))) }

func (l loop) ref(name string) operand.LabelRef { return operand.LabelRef(l.name + "_" + name) }
