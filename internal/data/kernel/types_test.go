package kernel

import (
	"strings"
	"testing"
)

func TestNamesAndSizes(t *testing.T) {
	sizes := map[string]int{
		"float32": 4, "float64": 8, "float16": 2, "bfloat16": 2, "int8": 1, "uint8": 1, "int16": 2, "int32": 4, "int64": 8,
	}
	for name, size := range sizes {
		dtype, err := ParseDType(name)
		if err != nil || dtype.String() != name || dtype.Size() != size || dtype.IsHalf() != strings.HasSuffix(name, "float16") {
			t.Errorf("%s parses to %s of %d bytes, error %v", name, dtype, dtype.Size(), err)
		}
	}
	for name, want := range map[string]Op{
		"sum": Sum, "prod": Prod, "min": Min, "max": Max, "avg": Avg, "and": And, "or": Or, "xor": Xor,
	} {
		if op, err := ParseOp(name); err != nil || op != want || op.String() != name {
			t.Errorf("%s parses to %s, error %v", name, op, err)
		}
	}
}

func TestCheckAcceptsOnlyWhatRuns(t *testing.T) {
	for dtype := range 256 {
		for op := range 256 {
			want := dtype >= 1 && dtype <= 9 && op >= 1 && (op <= 5 || op <= 8 && dtype >= 5)
			if err := Check(DType(dtype), Op(op)); (err == nil) != want {
				t.Fatalf("Check(%s, %s) = %v", DType(dtype), Op(op), err)
			}
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"", "sum", "float32", "Float32", "\x1b[2J", strings.Repeat("x", 1000)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		dtype, dtypeErr := ParseDType(name)
		op, opErr := ParseOp(name)
		if dtypeErr == nil && dtype.String() != name || opErr == nil && op.String() != name {
			t.Errorf("%q parses to %s and %s", name, dtype, op)
		}
		for _, err := range []error{dtypeErr, opErr} {
			if err != nil && (len(err.Error()) > 600 || strings.ContainsAny(err.Error(), "\x1b\n")) {
				t.Errorf("error is not one short line of text: %q", err)
			}
		}
	})
}
