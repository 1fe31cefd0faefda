package kernel

import (
	"bytes"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
)

// guardedPage returns a page between two that fault when touched.
func guardedPage(t testing.TB) []byte {
	size := os.Getpagesize()
	mapping, err := syscall.Mmap(-1, 0, 3*size, syscall.PROT_NONE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := syscall.Munmap(mapping); err != nil {
			t.Error(err)
		}
	})
	page := mapping[size : 2*size : 2*size]
	if err := syscall.Mprotect(page, syscall.PROT_READ|syscall.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	return page
}

var pageEdges = []func(page []byte, size int) []byte{
	func(page []byte, size int) []byte { return page[:size] },
	func(page []byte, size int) []byte { return page[len(page)-size:] },
}

func TestFoldStaysInsideItsSlices(t *testing.T) {
	const longest = 270
	rng := rand.New(rand.NewPCG(5, 6))
	a, b, out, out2 := guardedPage(t), guardedPage(t), guardedPage(t), guardedPage(t)
	for _, f := range allFolds() {
		inputs := randomSources(rng, f.In, 2, longest)
		want := naiveFold(f, inputs)
		for count := range longest {
			inSize, outSize := count*f.In.Size(), count*f.Out.Size()
			for _, edge := range pageEdges {
				srcs, dst, dst2 := [][]byte{edge(a, inSize), edge(b, inSize)}, edge(out, outSize), edge(out2, outSize)
				copy(srcs[0], inputs[0])
				copy(srcs[1], inputs[1])
				for _, set := range availableSets() {
					clear(dst)
					clear(dst2)
					f.runWith(set, dst, dst2, srcs)
					requireSame(t, set, f, srcs, dst, want[:outSize])
					requireSame(t, set, f, srcs, dst2, want[:outSize])
				}
			}
		}
	}
}

func TestCopyStreamingMatchesCopy(t *testing.T) {
	rng := rand.New(rand.NewPCG(7, 8))
	from, to := guardedPage(t), guardedPage(t)
	for i := range from {
		from[i] = byte(1 + rng.IntN(255))
	}
	want := make([]byte, len(to))
	for range 5000 {
		src, start, size := pageEdges[rng.IntN(2)](from, rng.IntN(400)), rng.IntN(64), rng.IntN(400)
		clear(to)
		clear(want)
		copy(want[start:start+size], src)
		CopyStreaming(to[start:start+size], src)
		if !bytes.Equal(to, want) {
			t.Fatalf("copying %d bytes to %d at offset %d differs from copy", len(src), size, start)
		}
	}
}
