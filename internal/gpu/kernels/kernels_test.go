package kernels

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/data/kernel"
)

// The test driver runs the source and not the PTX, so what only the PTX can get wrong is checked here.
func TestPTXHasEveryKernelAsCuLaunchesIt(t *testing.T) {
	var names []string
	for _, text := range strings.Split(PTX, ".entry ")[1:] {
		name, rest, _ := strings.Cut(text, "(")
		parameters, body, _ := strings.Cut(rest, ")")
		names = append(names, name)
		if strings.Count(parameters, ".param") != 6 || strings.Count(parameters, ".param .u64") != 6 {
			t.Errorf("%s does not take six 64-bit arguments: %s", name, parameters)
		}
		if !strings.Contains(body, "ld.global.v") || !strings.Contains(body, "st.global.v") {
			t.Errorf("%s lacks vector loads or stores", name)
		}
	}
	slices.Sort(names)
	if want := slices.Sorted(slices.Values(Names())); !slices.Equal(names, want) {
		t.Errorf("the PTX has %v, want %v", names, want)
	}
}

func TestPTXKeepsIEEEArithmetic(t *testing.T) {
	// An add or mul with no rounding mode is one that the driver may fuse.
	loose := regexp.MustCompile(`\bfma\.\S*|\S*\.(ftz|approx|full)\b|\b(add|sub|mul)\.f(32|64)`)
	if found := loose.FindString(PTX); found != "" {
		t.Errorf("the PTX contains %s", found)
	}
}

func TestOpsHaveTheNumbersOfTheSource(t *testing.T) {
	for i, name := range strings.Fields("sum prod min max avg and or xor") {
		if op := kernel.Op(i + 1); op.String() != name {
			t.Errorf("elements.cuh takes operation %d for %s, and it is %s", i+1, name, op)
		}
	}
	if kernel.Check(kernel.Int32, kernel.Xor+1) == nil {
		t.Error("package kernel has an operation that elements.cuh lacks")
	}
}

func TestStepsWithNoKernelAreRefused(t *testing.T) {
	for want, step := range map[string]Step{
		"no kernel combines float16 and bfloat16 into float32": {A: kernel.Float16, B: kernel.BFloat16, Out: kernel.Float32, Op: kernel.Sum},
		"no kernel combines int8 and int8 into int32":          {A: kernel.Int8, Out: kernel.Int32, Op: kernel.Sum},
		"not defined for float32":                              {A: kernel.Float32, Out: kernel.Float32, Op: kernel.Xor},
		"unknown operation":                                    {A: kernel.Float32, Out: kernel.Float32},
	} {
		if _, err := step.Index(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", step, err, want)
		}
	}
}
