//go:build !purego

package kernel

// detectSet has nothing to probe: Go requires NEON of every arm64 processor.
func detectSet() instructionSet { return neon }
