package main

import "github.com/ringd/ringd/internal/data/kernel/gen/spec"

// Vector registers. 0 to 7 are accumulators.
const (
	inputVec   = 8  // to 15
	packedVec  = 16 // to 19: half types as they are in memory
	tempVec    = 20
	divisorVec = 21
	nanVec     = 22
	keptBitVec = 23 // the lowest bit of a float32 that bfloat16 keeps
	biasVec    = 24
)

const (
	vectorSize       = 16
	cacheLine        = 64
	prefetchDistance = 1024 // bytes ahead in each source
)

// A loop folds one block of elements per turn: it reads the block from every source into
// the accumulators, and only then stores it.
type loop struct {
	*assembly
	spec.Kernel
	name    string
	vectors int // accumulators; with only one, the block is a single element
}

func writeKernel(a *assembly, k spec.Kernel) {
	a.WriteString("\nTEXT ·" + k.Name() + "(SB), NOSPLIT, $0-64\n")
	a.emit("MOVD dst+0(FP), R0")
	a.emit("MOVD dst2+8(FP), R1")
	a.emit("MOVD srcs_base+16(FP), R2")
	a.emit("MOVD srcs_len+24(FP), R3")
	a.emit("MOVD count+40(FP), R4")
	a.emit("MOVBU op+48(FP), R5")
	a.emit("MOVD $%d, R10", spec.SliceHeaderSize)
	a.emit("MADD R10, R2, R3, R3")
	a.emit("MOVD ZR, R7")
	if k.IsFloat() {
		loadFloatConstants(a, k)
	}
	loop{a, k, "unrolled", 8}.write()
	loop{a, k, "pair", 2}.write()
	loop{a, k, "element", 1}.write()
	a.emit("RET")
}

func (l loop) write() {
	l.label("block")
	l.emit("CMP $%d, R4", l.elements())
	l.branch("BLT", "done")
	l.emit("MOVD R2, R8")
	l.loadSource(0)
	l.emit("CMP R3, R8")
	l.branch("BEQ", "finish")
	l.foldSources()

	l.label("finish")
	if l.IsFloat() {
		l.finishFloats()
	}
	results := l.narrow()
	l.store("R0", results)
	l.branch("CBZ R1,", "next")
	l.store("R1", results)
	l.label("next")
	l.emit("ADD $%d, R7", l.elements()*l.In.Size)
	l.emit("SUB $%d, R4", l.elements())
	l.branch("B", "block")
	l.label("done")
}

// foldSources loads each further source, and branches to the operation. Sum falls through.
func (l loop) foldSources() {
	l.label("source")
	l.loadSource(inputVec)
	ops := l.Ops()
	for i, op := range ops {
		l.label(op.Name)
		if i+1 < len(ops) {
			l.emit("CMP $%d, R5", op.Code)
			l.branch("BNE", ops[i+1].Name)
		}
		for acc := range l.vectors {
			l.combine(op, acc, inputVec+acc)
		}
		l.emit("CMP R3, R8")
		l.branch("BNE", "source")
		if i+1 < len(ops) {
			l.branch("B", "finish")
		}
	}
}

// loadSource reads this block of the next source into the vectors from first on.
func (l loop) loadSource(first int) {
	size := l.elements() * l.In.Size
	l.emit("MOVD.P %d(R8), R9", spec.SliceHeaderSize)
	l.emit("ADD R7, R9")
	for line := 0; line+cacheLine <= size; line += cacheLine {
		l.emit("PRFM %d(R9), PLDL1KEEP", prefetchDistance+line)
	}
	into := first
	if l.In.IsHalf() {
		into = packedVec
	}
	if l.vectors == 1 {
		l.emit("%s (R9), R10", map[int]string{1: "MOVBU", 2: "MOVHU", 4: "MOVWU", 8: "MOVD"}[size])
		l.emit("FMOVD R10, F%d", into)
	} else if size == vectorSize {
		l.emit("FMOVQ (R9), F%d", into)
	} else {
		for i := 0; i < size/vectorSize; i += 2 {
			l.emit("FLDPQ %d(R9), (F%d, F%d)", i*vectorSize, into+i, into+i+1)
		}
	}
	l.widen(first)
}

// store writes the vectors from first on, and advances the pointer in base.
func (l loop) store(base string, first int) {
	size := l.elements() * l.Out.Size
	if l.vectors == 1 {
		l.emit("FMOVD F%d, R10", first)
		l.emit("%s.P R10, %d(%s)", map[int]string{1: "MOVB", 2: "MOVH", 4: "MOVW", 8: "MOVD"}[size], size, base)
	} else if size == vectorSize {
		l.emit("FMOVQ.P F%d, %d(%s)", first, size, base)
	} else {
		for i := 0; i < size/vectorSize; i += 2 {
			l.emit("FSTPQ.P (F%d, F%d), %d(%s)", first+i, first+i+1, 2*vectorSize, base)
		}
	}
}

func (l loop) elements() int {
	if l.vectors == 1 {
		return 1
	}
	return l.vectors * vectorSize / l.Lane().Size
}

func (l loop) label(name string) { l.WriteString(l.name + "_" + name + ":\n") }

func (l loop) branch(instruction, target string) { l.emit("%s %s_%s", instruction, l.name, target) }
