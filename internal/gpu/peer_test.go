//go:build cuda

package gpu_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/kernels"
	"github.com/ringd/ringd/internal/gpu/testdriver"
)

// rank is one process of a node. Files in a folder stand in for the node's shared memory.
type rank struct {
	t      *testing.T
	index  int
	folder string
}

// onRanks runs body in count processes, each with what env returns for it.
func onRanks(t *testing.T, count int, env func(index int) []string, body func(rank)) {
	if isChild() {
		index, err := strconv.Atoi(os.Getenv("GPU_TEST_RANK"))
		must(t, err)
		body(rank{t, index, os.Getenv("GPU_TEST_FOLDER")})
		return
	}
	folder := t.TempDir()
	for index := range count {
		defer spawn(t, append(env(index), fmt.Sprint("GPU_TEST_RANK=", index), "GPU_TEST_FOLDER="+folder)...)()
	}
}

func (r rank) publish(topic string, value any) {
	data, err := binary.Append(nil, binary.LittleEndian, value)
	must(r.t, err)
	path := filepath.Join(r.folder, fmt.Sprint(topic, r.index))
	must(r.t, os.WriteFile(path+".new", data, 0o600))
	must(r.t, os.Rename(path+".new", path))
}

func (r rank) receive(topic string, from int, value any) {
	eventually(r.t, fmt.Sprint(topic, " of rank ", from), func() bool {
		data, err := os.ReadFile(filepath.Join(r.folder, fmt.Sprint(topic, from)))
		return err == nil && binary.Read(bytes.NewReader(data), binary.LittleEndian, value) == nil
	})
}

func (r rank) barrier(topic string, count int) {
	r.publish(topic, true)
	for from := range count {
		r.receive(topic, from, new(bool))
	}
}

// join opens the rank's GPU, shares a staging buffer, and tries to map its left neighbour's.
func (r rank) join(count, size int) (trainer *testdriver.Trainer, d *gpu.Device, own, left gpu.Ptr, importErr error) {
	all, err := gpu.Devices()
	must(r.t, err)
	trainer = testdriver.NewTrainer(r.t, r.index%len(all))
	d = open(r.t, trainer)
	own, err = d.Alloc(size)
	must(r.t, err)
	handle, err := d.Export(own)
	must(r.t, err)
	r.publish("handle", handle)
	r.receive("handle", (r.index+count-1)%count, &handle)
	left, importErr = d.Import(handle)
	return trainer, d, own, left, importErr
}

func TestPeerRingRoundsHalvesOnce(t *testing.T) {
	const ranks, count = 4, 10_001
	const half, wide = kernel.BFloat16, kernel.Float32
	hops := [ranks]kernels.Step{
		1: {A: half, B: half, Out: wide, Op: kernel.Avg},
		2: {A: wide, B: half, Out: wide, Op: kernel.Avg},
		3: {A: wide, B: half, Out: half, Op: kernel.Avg, Divisor: ranks},
	}
	var inputs [][]byte
	for index := range uint64(ranks) {
		inputs = append(inputs, elements(rand.New(rand.NewPCG(index, 0)), half, count))
	}
	want := onCPU(kernel.Fold{In: half, Out: half, Op: kernel.Avg, Divisor: ranks}, inputs...)

	body := func(r rank) {
		t := r.t
		trainer, d, own, left, err := r.join(ranks, 4*count)
		r.publish("linked", !errors.Is(err, gpu.ErrNoPeerAccess))
		for from := range ranks {
			var linked bool
			r.receive("linked", from, &linked)
			if !linked && testdriver.Real() {
				t.Skip("these GPUs cannot map each other's memory")
			}
		}
		must(t, err)
		must(t, d.LoadKernels())
		tensor := trainer.Tensor(inputs[r.index])
		if r.index == 0 {
			must(t, d.Copy(own, tensor, len(want)))
		} else {
			r.receive("folded", r.index-1, new(bool))
			must(t, d.Fold(hops[r.index], own, left, tensor, count))
		}
		drain(t, d)
		r.publish("folded", true)
		if r.index == 0 {
			r.receive("folded", ranks-1, new(bool))
			must(t, d.Copy(tensor, left, len(want)))
			drain(t, d)
			wantBytes(t, "average", trainer.Read(tensor, len(want)), want)
		}
		if !testdriver.Real() && testdriver.Count(t, "contexts") != 1 {
			t.Errorf("%d contexts were created", testdriver.Count(t, "contexts"))
		}
		must(t, d.Release(left))
		r.barrier("released", ranks)
		must(t, d.Free(own))
	}
	t.Run("own-GPUs", func(t *testing.T) {
		exclusive := "TESTCUDA_EXCLUSIVE=" + t.TempDir()
		onRanks(t, ranks, func(int) []string { return []string{exclusive} }, body)
	})
	t.Run("one-GPU", func(t *testing.T) {
		testdriver.SkipIfReal(t)
		onRanks(t, ranks, func(int) []string { return []string{"CUDA_VISIBLE_DEVICES=2"} }, body)
	})
}

func TestWithoutPeerAccessTheStagedPathWorks(t *testing.T) {
	testdriver.SkipIfReal(t)
	for name, c := range map[string]struct {
		env  func(index int) string
		want string
	}{
		"gpus-per-task": {func(index int) string { return fmt.Sprint("CUDA_VISIBLE_DEVICES=", index) }, "hidden"},
		"mig":           {func(index int) string { return "CUDA_VISIBLE_DEVICES=" + testdriver.MIGLabel(index) }, "hidden"},
		"no-link":       {func(int) string { return "TESTCUDA_NO_PEER=1" }, "no direct path"},
	} {
		t.Run(name, func(t *testing.T) {
			onRanks(t, 2, func(index int) []string { return []string{c.env(index)} }, func(r rank) {
				trainer, d, _, _, err := r.join(2, 64)
				wantError(t, err, c.want)
				if !errors.Is(err, gpu.ErrNoPeerAccess) {
					t.Errorf("%v is not ErrNoPeerAccess", err)
				}
				tensor := trainer.Tensor(noise(1, 9000))
				invertThroughWindow(t, d, pinnedWindow(t, d, 4096), 2, tensor, 9000)
				wantBytes(t, "tensor", trainer.Read(tensor, 9000), invert(noise(1, 9000)))
			})
		})
	}
}

func TestBadHandlesAreRefused(t *testing.T) {
	_, d := start(t)
	staging, err := d.Alloc(64)
	must(t, err)
	own, err := d.Export(staging)
	must(t, err)
	for _, handle := range []gpu.Handle{own, {GPU: own.GPU}, {}} {
		_, err := d.Import(handle)
		wantError(t, err, "cannot map the memory of GPU "+handle.GPU.String())
	}
	drain(t, d)
}
