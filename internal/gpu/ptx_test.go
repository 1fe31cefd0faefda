//go:build cuda

package gpu_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/ringd/ringd/internal/gpu/kernels"
	"github.com/ringd/ringd/internal/gpu/kernels/ptxtest"
)

// The stand-in driver runs the kernels' source. This runs what is shipped.
func TestThePTXGivesTheCPUsBits(t *testing.T) {
	module, err := ptxtest.Parse(kernels.PTX)
	must(t, err)
	random := rand.New(rand.NewPCG(3, 4))
	for _, step := range allSteps() {
		index, err := step.Index()
		must(t, err)
		// Aligned operands take the vector loop, and a shifted one the other.
		for _, shifted := range []int{-1, -1, random.IntN(3)} {
			count := 1 + random.IntN(600)
			a, b := elements(random, step.A, count), []byte(nil)
			if step.B != 0 {
				b = elements(random, step.B, count)
			}
			want := stepOnCPU(step, a, b)
			got := filled(0xEE, len(want))
			memory, arguments := ptxtest.Memory{}, []uint64{0, 0, 0, uint64(count), uint64(step.Op), uint64(step.Divisor)}
			for i, operand := range [][]byte{got, slices.Clone(a), slices.Clone(b)} {
				if operand != nil {
					arguments[i] = uint64(i+1) << 40
					if i == shifted {
						arguments[i] += uint64(len(operand) / count)
					}
					memory[arguments[i]] = operand
				}
			}
			must(t, module.Launch(kernels.Names()[index], 1+random.IntN(3), 1+random.IntN(5), memory, arguments))
			wantBytes(t, fmt.Sprintf("%+v with operand %d shifted", step, shifted), got, want)
		}
	}
	if reached, all := module.Coverage(); reached < all*3/4 {
		t.Errorf("%d of %d instructions have run", reached, all)
	}
}
