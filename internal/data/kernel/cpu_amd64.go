//go:build !purego

package kernel

import "golang.org/x/sys/cpu"

func detectSet() instructionSet {
	const f16c = 1 << 29 // package cpu does not report it
	switch {
	case !cpu.X86.HasAVX2 || featureBits()&f16c == 0:
		return portable
	// Requiring VBMI2 leaves out Skylake and Cascade Lake, which lower their clock for 512-bit work.
	case cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512VBMI2:
		return avx512
	}
	return avx2
}

// featureBits returns ECX of CPUID leaf 1.
func featureBits() uint32
