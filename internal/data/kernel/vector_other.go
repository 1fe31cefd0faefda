//go:build !(amd64 || arm64) || purego

package kernel

func detectSet() instructionSet { return portable }

func (f Fold) runWith(_ instructionSet, dst, dst2 []byte, srcs [][]byte) {
	f.runPortable(dst, dst2, srcs)
}
