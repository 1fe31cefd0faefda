// Package testdriver builds a libcuda.so.1 that needs no GPU, for tests only. It checks our logic
// under the real cu. It proves nothing about the PTX, NVIDIA's driver, or speed.
//
// Its device pointers fault when the host touches them. Each stream is a thread that delays its
// work, so a missing synchronisation gives wrong data. The kernels are the product's own source,
// compiled for the host, and trap on a misaligned load.
//
// A Go test calls Main from TestMain and plays the trainer with a Trainer (both need the build
// tag cuda). With RINGD_TEST_GPU=real the same test uses the machine's driver. Any other program
// puts the output of `go run ./internal/gpu/testdriver/path` in LD_LIBRARY_PATH.
//
// # Settings
//
//	CUDA_VISIBLE_DEVICES      as usual; see GPULabel and MIGLabel for the UUIDs
//	TESTCUDA_DEVICES=4        GPUs in the machine
//	TESTCUDA_DELAY_US=200     mean delay before each copy or kernel
//	TESTCUDA_EXCLUSIVE=DIR    exclusive-process mode, among the processes that name this folder
//	TESTCUDA_NO_PEER=1        no GPU can map another's memory
//	TESTCUDA_BROKEN_PEER=1    mapping succeeds and gives wrong data
//	TESTCUDA_FAIL=F:SKIP:CODE as a call of Fail
//
// From C or ctypes, Count, Fail and Freeze are testcudaCount, testcudaFail and testcudaFreeze, and
// cuLaunchHostFunc with libc's usleep stalls one stream.
package testdriver

import "fmt"

// GPULabel is how CUDA_VISIBLE_DEVICES names a physical GPU by UUID.
func GPULabel(physical int) string {
	return fmt.Sprintf("GPU-%08x-7e57-0000-0000-000000000000", physical)
}

// MIGLabel is how CUDA_VISIBLE_DEVICES names the MIG instance of a physical GPU.
func MIGLabel(physical int) string {
	return fmt.Sprintf("MIG-%08x-7e57-0000-0000-000000000001", physical)
}
