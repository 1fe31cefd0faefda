//go:build cuda

package loader_test

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/gpu/testdriver"
	"github.com/ringd/ringd/internal/testbed"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, env []string, command ...string) string {
	t.Helper()
	process := exec.CommandContext(t.Context(), command[0], command[1:]...)
	process.Env = append(os.Environ(), env...)
	output, err := process.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", command, err, output)
	}
	return string(output)
}

func TestSharedLibraryNeedsNoDriver(t *testing.T) {
	scratch := t.TempDir()
	library, host := filepath.Join(scratch, "library.so"), filepath.Join(scratch, "host")
	run(t, nil, "go", "build", "-tags=cuda", "-buildmode=c-shared", "-buildvcs=false", "-o", library, "./testdata/library")
	run(t, nil, "gcc", "-o", host, "testdata/host.c", "-ldl")

	file, err := elf.Open(library)
	must(t, err)
	defer func() { must(t, file.Close()) }()
	needed, err := file.ImportedLibraries()
	must(t, err)
	if strings.Contains(strings.Join(needed, " "), "cuda") {
		t.Errorf("the library needs %v", needed)
	}
	symbols, err := file.DynamicSymbols()
	must(t, err)
	driverName := regexp.MustCompile(`^(cu[A-Z]|ringd_(slot|load)_)`)
	for _, symbol := range symbols {
		if driverName.MatchString(symbol.Name) {
			t.Errorf("the library exports or imports %s", symbol.Name)
		}
	}

	driver, err := testdriver.Build()
	must(t, err)
	// A file that cannot be loaded ends the search, so this works on a machine with a driver too.
	must(t, os.WriteFile(filepath.Join(scratch, "libcuda.so.1"), nil, 0o600))
	for folder, want := range map[string]string{
		driver:  "[GPU 0 (Test GPU, " + testdriver.GPULabel(1)[4:] + ")] <nil>",
		scratch: "no usable GPU: cannot load the NVIDIA driver",
	} {
		if got := run(t, []string{"LD_LIBRARY_PATH=" + folder, "CUDA_VISIBLE_DEVICES=1"}, host, library); !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestJumpKeepsArgumentsAndResult(t *testing.T) {
	include := strings.TrimSpace(run(t, nil, "../../../scripts/cuda-header"))
	for arch, machine := range map[string]string{"amd64": "x86_64", "arm64": "aarch64"} {
		t.Run(arch, func(t *testing.T) {
			compiler, emulator := "gcc", []string(nil)
			if arch != runtime.GOARCH {
				compiler, emulator = machine+"-linux-gnu-gcc", []string{"qemu-" + machine, "-L", "/usr/" + machine + "-linux-gnu"}
				testbed.Tool(t, compiler)
				testbed.Tool(t, emulator[0])
			}
			scratch := t.TempDir()
			caller := filepath.Join(scratch, "caller")
			run(t, nil, compiler, "-I", include, "-DDRIVER", "-shared", "-fPIC", "-o", filepath.Join(scratch, "libcuda.so.1"), "testdata/jump.c")
			run(t, nil, compiler, "-I", include, "-O2", "-o", caller, "testdata/jump.c", "shim.c", "-ldl")
			got := run(t, []string{"LD_LIBRARY_PATH=" + scratch}, append(emulator, caller)...)
			if want := "early 3\nlaunch 0x1 2 3 4 5 6 7 8 0x9 0xa 0xb\nresult 600\nmissing 801\n"; got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		})
	}
}
