// Package testbed runs real programs and real launchers for tests. A package that builds programs or uses
// the cluster needs: func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }
package testbed

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

const buildTimeout = 10 * time.Minute

var (
	// scratch is one test run's folder. All hosts of the cluster see it.
	scratch string

	buildMutex sync.Mutex
	built      = make(map[string]string)
)

// Main runs the tests, then removes what they built and takes the cluster down.
func Main(m *testing.M) int {
	// The cluster's sockets need a short path, which TMPDIR may not be.
	folder, err := os.MkdirTemp("/tmp", "ringd")
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	scratch = folder
	code := m.Run()
	if err := errors.Join(stopCluster(), os.RemoveAll(folder)); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return code
}

// Root returns the folder that holds go.mod.
func Root(t testing.TB) string {
	t.Helper()
	folder, err := os.Getwd()
	for ; err == nil && folder != "/"; folder = filepath.Dir(folder) {
		if _, err := os.Stat(filepath.Join(folder, "go.mod")); err == nil {
			return folder
		}
	}
	t.Fatalf("found no go.mod above the working folder: %v", err)
	return ""
}

// Folder returns a new folder that all hosts of the cluster see.
func Folder(t testing.TB) string {
	t.Helper()
	if scratch == "" {
		t.Fatal("this package's TestMain must call testbed.Main")
	}
	folder, err := os.MkdirTemp(scratch, "")
	if err != nil {
		t.Fatal(err)
	}
	return folder
}

// Ringd returns the path of the ringd program, built without cgo as it is shipped.
func Ringd(t testing.TB) string {
	t.Helper()
	return Build(t, "./cmd/ringd")
}

// Build compiles a Go package, named from Root, once per test run. Without flags, cgo is off.
func Build(t testing.TB, pkg string, flags ...string) string {
	t.Helper()
	buildMutex.Lock()
	defer buildMutex.Unlock()
	key := strings.Join(flags, " ") + " " + pkg
	if built[key] == "" {
		path := filepath.Join(Folder(t), filepath.Base(pkg))
		build := Command{Args: append(append([]string{"go", "build", "-C", Root(t), "-buildvcs=false", "-o", path}, flags...), pkg), Timeout: buildTimeout}
		if len(flags) == 0 {
			build.Env = []string{"CGO_ENABLED=0"}
		}
		build.MustRun(t)
		built[key] = path
	}
	return built[key]
}

// Missing skips the test for want of something, or fails it if RINGD_TEST_ALL=1.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("RINGD_TEST_ALL") == "1" {
		t.Fatalf("needs %s, and RINGD_TEST_ALL=1 forbids skipping", what)
	}
	t.Skipf("needs %s", what)
}

// Tool returns the path of a program, given by name or by path, and calls Missing if there is none.
func Tool(t testing.TB, name string) string {
	t.Helper()
	for _, candidate := range []string{name, filepath.Join("/usr/sbin", name)} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	Missing(t, name)
	return ""
}

// Cached returns the path of a program in the project's cache folder, such as "ompi5/bin/mpirun".
func Cached(t testing.TB, name string) string {
	t.Helper()
	cache, err := os.UserCacheDir()
	if err != nil {
		Missing(t, "a cache folder: "+err.Error())
	}
	return Tool(t, filepath.Join(cache, "ringd", name))
}
