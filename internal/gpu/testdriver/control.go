//go:build cuda

package testdriver

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdlib.h>

static void *library;

static const char *open_library(const char *path) {
	library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	return library ? NULL : dlerror();
}

static long count(const char *name) { return ((long (*)(const char *))dlsym(library, "testcudaCount"))(name); }

static void fail(const char *function, int skip, int code) {
	((void (*)(const char *, int, int))dlsym(library, "testcudaFail"))(function, skip, code);
}

static void freeze(int frozen) { ((void (*)(int))dlsym(library, "testcudaFreeze"))(frozen); }

static void block(int blocked) { ((void (*)(int))dlsym(library, "testcudaBlock"))(blocked); }
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"unsafe"
)

// folderVariable tells a test's child processes that the driver is built and the environment set.
const folderVariable = "TESTCUDA_FOLDER"

// Main runs the tests with the test driver in place for this process and its children, unless
// Real. Call it as os.Exit(testdriver.Main(m)).
func Main(m *testing.M) int {
	if err := Install(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return m.Run()
}

// Install is the set-up of Main, for a TestMain that has more to do. It must come before any GPU call.
func Install() error {
	if Real() {
		return nil
	}
	folder := os.Getenv(folderVariable)
	if folder == "" {
		var err error
		folder, err = Build()
		if err != nil {
			return err
		}
		search := folder
		if others := os.Getenv("LD_LIBRARY_PATH"); others != "" {
			search += ":" + others
		}
		err = errors.Join(os.Setenv(folderVariable, folder), os.Setenv("LD_LIBRARY_PATH", search), os.Unsetenv("CUDA_VISIBLE_DEVICES"))
		if err != nil {
			return err
		}
	}
	// This process has already read LD_LIBRARY_PATH, but a library that is open answers to its soname.
	path := C.CString(filepath.Join(folder, libraryName))
	defer C.free(unsafe.Pointer(path))
	if why := C.open_library(path); why != nil {
		return fmt.Errorf("cannot open the test driver: %s", C.GoString(why))
	}
	return nil
}

// Real reports whether the tests run on the machine's own driver.
func Real() bool { return os.Getenv("RINGD_TEST_GPU") == "real" }

// SkipIfReal skips a test that steers or watches the test driver.
func SkipIfReal(t testing.TB) {
	t.Helper()
	if Real() {
		t.Skip("needs the test driver")
	}
}

// Count reads one of this process's counters.
//
// Totals: "inits" (cuInit calls), "contexts" (created), "syncs" (waits for a whole context, which
// frees, unpins and module loads imply), "blocking" (calls that waited for one stream), "launches", "copies".
// Present now: "retains" (of primary contexts), "streams", "events", "allocations", "pinned", "modules".
func Count(t testing.TB, name string) int {
	t.Helper()
	SkipIfReal(t)
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	count := int(C.count(text))
	if count < 0 {
		t.Fatalf("the test driver has no counter %q", name)
	}
	return count
}

// Fail lets skip calls of a driver function (named without its _v2) pass, and makes the next one
// return code. The name "work" fails a copy or kernel as it runs, which ruins its context for good.
func Fail(t testing.TB, function string, skip, code int) {
	t.Helper()
	SkipIfReal(t)
	text := C.CString(function)
	defer C.free(unsafe.Pointer(text))
	C.fail(text, C.int(skip), C.int(code))
}

// Freeze stops every stream of this process, like a hung GPU, until thaw or the end of the test.
func Freeze(t testing.TB) (thaw func()) {
	t.Helper()
	SkipIfReal(t)
	C.freeze(1)
	thaw = func() { C.freeze(0) }
	t.Cleanup(thaw)
	return thaw
}

// Block makes every call that needs a context wait, as behind another thread's cudaFree, until release or the end of the test.
func Block(t testing.TB) (release func()) {
	t.Helper()
	SkipIfReal(t)
	C.block(1)
	release = func() { C.block(0) }
	t.Cleanup(release)
	return release
}
