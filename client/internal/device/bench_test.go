//go:build cuda

package device_test

import (
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/gpu/testdriver"
	"github.com/ringd/ringd/internal/testbed"
)

func TestBenchOnGPUs(t *testing.T) {
	testdriver.SkipIfReal(t)
	ringd := testbed.Build(t, "./cmd/ringd", "-tags", "cuda")
	run := func(env string, flags ...string) testbed.Result {
		args := []string{ringd, "run", "-n", "2", "--", ringd, "bench", "--device", "cuda", "--sizes", "0,600K", "--once", "--json"}
		return testbed.Command{Args: append(args, flags...), Env: []string{env, "RINGD_LOG_LEVEL=info"}}.Run(t)
	}
	for _, collective := range strings.Fields("all-reduce broadcast reduce all-gather reduce-scatter all-to-all gather scatter send-receive barrier") {
		if result := run("TESTCUDA_DELAY_US=40", "--collective", collective); result.Code != 0 || !strings.Contains(result.Stdout, `"wrong":0`) {
			t.Errorf("%s: %v", collective, result)
		}
	}
	if result := run(peerPath, "--async", "3", "--dtype", "bfloat16"); result.Code != 0 || !strings.Contains(result.Stderr, "path=peer") {
		t.Errorf("the peer path: %v", result)
	}
	if result := run("CUDA_VISIBLE_DEVICES=-1"); result.Code == 0 || !strings.Contains(result.Stderr, "no usable GPU") {
		t.Errorf("with no GPU: %v", result)
	}
}
