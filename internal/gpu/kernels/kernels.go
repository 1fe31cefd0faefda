// Package kernels holds the GPU's reduce kernels as PTX, which the driver compiles for the
// GPU at hand. They give the same bits as package kernel. `make ptx` regenerates the PTX.
package kernels

import (
	_ "embed" // for the PTX
	"fmt"
	"slices"

	"github.com/ringd/ringd/internal/data/kernel"
)

// PTX is the module. Every kernel in it takes (dst, a, b, count, op, divisor), 64 bits each.
//
//go:embed fold.ptx
var PTX string

// Step is one hop of a ring: dst = a op b, as [kernel.Fold] would compute it. With B zero
// there is no second input, and the step only divides and converts.
//
// The three types are equal, except around a half type h, which a ring rounds once by taking
// (h, h) to Float32 in its first step, (Float32, h) to Float32 in the middle, and (Float32, h)
// to h in its last. (Float32, Float32) to h exists too.
type Step struct {
	A, B, Out kernel.DType
	Op        kernel.Op
	// Divisor divides the result of an Avg when it is above 1, so only the last step sets it.
	Divisor int
}

type signature struct{ a, b, out kernel.DType }

var signatures = listSignatures()

func listSignatures() []signature {
	const wide = kernel.Float32
	var all []signature
	for t := kernel.Float32; t.Size() > 0; t++ {
		all = append(all, signature{t, t, t})
		if t.IsHalf() {
			all = append(all, signature{t, t, wide}, signature{wide, t, wide}, signature{wide, t, t}, signature{wide, wide, t})
		}
	}
	return all
}

// Names lists the kernels in PTX.
func Names() []string {
	names := make([]string, len(signatures))
	for i, s := range signatures {
		names[i] = fmt.Sprintf("fold_%s_%s_%s", s.a, s.b, s.out)
	}
	return names
}

// Index returns the position in [Names] of the step's kernel, or says why there is none.
func (s Step) Index() (int, error) {
	if err := kernel.Check(s.A, s.Op); err != nil {
		return 0, err
	}
	wanted := signature{s.A, s.B, s.Out}
	if s.B == 0 {
		wanted.b = s.A
	}
	index := slices.Index(signatures, wanted)
	if index < 0 {
		return 0, fmt.Errorf("no kernel combines %s and %s into %s", wanted.a, wanted.b, wanted.out)
	}
	return index, nil
}

const (
	// BlockSize is the number of threads in a block.
	BlockSize = 256
	// maxBlocks keeps 2 MiB of loads per input in flight, and leaves a large GPU room for the trainer's kernels.
	maxBlocks = 512
	packBytes = 16
)

// Blocks returns how many blocks to launch for count elements. Any number above 0 is correct.
func (s Step) Blocks(count int) int {
	perBlock := BlockSize * packBytes / max(s.A.Size(), s.Out.Size())
	return min(count/perBlock+1, maxBlocks)
}
