//go:build !cuda

package cuda_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/client/cuda"
	"github.com/ringd/ringd/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

func TestABuildWithoutTheTagSaysSo(t *testing.T) {
	const advice = "built without GPU support"
	t.Setenv("RINGD_BINARY", testbed.Ringd(t))
	t.Setenv("RINGD_INTERFACE", "lo")
	id, err := client.NewUniqueID()
	if err != nil {
		t.Fatal(err)
	}
	comm, err := client.Connect(t.Context(), client.WithRank(0, 1, id))
	if err != nil {
		t.Fatal(err)
	}
	tensor := cuda.Slice[float32]{Ptr: 1 << 20, Len: 1}
	err = cuda.StartAllReduce(t.Context(), comm, tensor, tensor, client.Sum, 0).Wait()
	if !errors.Is(err, client.ErrInvalid) || !strings.Contains(err.Error(), advice) {
		t.Errorf("all-reduce: %v", err)
	}
	if err := errors.Join(comm.Barrier(t.Context()), comm.Close()); err != nil {
		t.Error(err)
	}
	bench := testbed.Command{Args: []string{testbed.Ringd(t), "bench", "--device", "cuda"}}.Run(t)
	if bench.Code == 0 || !strings.Contains(bench.Stderr, advice) {
		t.Errorf("bench: %v", bench)
	}
}

func TestTheCPUClientImportsNoGPUCode(t *testing.T) {
	imports := testbed.Command{Args: []string{"go", "list", "-tags", "cuda", "-deps", ".."}}.MustRun(t).Stdout
	if strings.Contains(imports, "gorgonia") || strings.Contains(imports, "internal/gpu") || !strings.Contains(imports, "internal/engine") {
		t.Errorf("package client depends on:\n%s", imports)
	}
}
