// Command amd64 writes the AVX2 and AVX-512 kernels.
package main

import (
	"flag"
	"log"
	"os"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/ringd/ringd/internal/data/kernel/gen/spec"
)

const cacheLine = 64

func main() {
	codecPath := flag.String("codec", "codec_amd64.s", "the file for the kernels that pack and quantize")
	build.ConstraintExpr("!purego")
	for _, kernel := range spec.Kernels() {
		writeKernel(kernel)
	}
	writeStreamLines()
	writeFeatureBits()
	build.Generate()
	if err := os.WriteFile(*codecPath, codecText(), 0o644); err != nil {
		log.Fatal(err)
	}
}

func writeStreamLines() {
	build.TEXT("streamLines", build.NOSPLIT, "func(dst, src *byte, lines int)")
	dst := build.Load(build.Param("dst"), build.GP64())
	src := build.Load(build.Param("src"), build.GP64())
	lines := build.Load(build.Param("lines"), build.GP64())
	build.Label("line")
	build.VMOVDQU(operand.Mem{Base: src}, reg.Y0)
	build.VMOVDQU(operand.Mem{Base: src, Disp: 32}, reg.Y1)
	build.VMOVNTDQ(reg.Y0, operand.Mem{Base: dst})
	build.VMOVNTDQ(reg.Y1, operand.Mem{Base: dst, Disp: 32})
	build.ADDQ(operand.U8(cacheLine), src)
	build.ADDQ(operand.U8(cacheLine), dst)
	build.DECQ(lines)
	build.JNZ(operand.LabelRef("line"))
	build.SFENCE()
	build.VZEROUPPER()
	build.RET()
}

func writeFeatureBits() {
	build.TEXT("featureBits", build.NOSPLIT, "func() uint32")
	build.MOVL(operand.U32(1), reg.EAX)
	build.XORL(reg.ECX, reg.ECX)
	build.CPUID()
	build.Store(reg.ECX, build.ReturnIndex(0))
	build.RET()
}
