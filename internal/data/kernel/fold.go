// Package kernel works on buffers element by element: the arithmetic of a reduction, and the packing and rounding of floats.
//
// The assembly kernels and their portable twin give the same bits for every input, so
// ranks on different processors agree.
package kernel

//go:generate go run -C gen ./amd64 -out ../fold_amd64.s -codec ../codec_amd64.s
//go:generate go run -C gen ./arm64 -out ../fold_arm64.s -codec ../codec_arm64.s

// Fold describes one reduction. In and Op must pass Check. Out equals In, except that a
// half type may be widened to Float32 and Float32 may be rounded to a half type.
//
// Half types are accumulated in float32 and rounded once, to nearest even. Integers wrap.
// Min and Max propagate NaN and put -0 below +0. A NaN result is always the positive quiet
// NaN with no payload, even from a single source.
type Fold struct {
	In, Out DType
	Op      Op
	// Divisor divides the sum of an Avg when it is above 1, before any rounding to a half
	// type. Integers truncate toward zero. Other operations ignore it.
	Divisor int
}

// Run sets dst[i] = (srcs[0][i] op srcs[1][i]) op ..., strictly in that order, for each of
// the len(dst)/Out.Size() elements. Unless dst2 is nil, it gets the same bytes.
//
// Every slice must hold that many elements, at any alignment. dst and dst2 may start where
// a source starts, but must not overlap one in any other way. Run does not allocate.
func (f Fold) Run(dst, dst2 []byte, srcs [][]byte) { f.runWith(bestSet, dst, dst2, srcs) }

func (f Fold) divides() bool { return f.Op == Avg && f.Divisor > 1 }

// instructionSet picks an implementation. The generators in gen/ rely on these values.
type instructionSet uint8

const (
	portable instructionSet = iota
	neon
	avx2
	avx512 // avx2, with wider loops for sums of half types, packing and quantizing
)

var bestSet = detectSet()

func (set instructionSet) String() string {
	return [...]string{"portable", "neon", "avx2", "avx512"}[set]
}

// Implementation names the kernels that Run uses: "avx512", "avx2", "neon" or "portable".
func Implementation() string { return bestSet.String() }
