//go:build !(amd64 || arm64) || purego

package kernel

func detectSet() instructionSet { return portable }

func (f Fold) runWith(_ instructionSet, dst, dst2 []byte, srcs [][]byte) {
	f.runPortable(dst, dst2, srcs)
}

func packVectors(_ instructionSet, _, _, _ []byte, _ int) bool   { return false }
func unpackVectors(_ instructionSet, _, _, _ []byte, _ int) bool { return false }
func quantizeVectors(_ instructionSet, _, _, _ []byte) int       { return 0 }
func dequantizeVectors(_ instructionSet, _, _ []byte) int        { return 0 }
