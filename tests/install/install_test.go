// Package install_test uses what make install and make dist produce, away from the checkout and without root.
package install_test

import (
	"debug/elf"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

const (
	nobody = "65534"
	// oldestGlibc is the minor version of RHEL 8's glibc 2.28.
	oldestGlibc = 28
)

func runMake(t *testing.T, args ...string) {
	t.Helper()
	testbed.Command{Args: append([]string{testbed.Tool(t, "make"), "-C", testbed.Root(t)}, args...), Timeout: 10 * time.Minute}.MustRun(t)
}

// newHome returns a folder that any user may write to.
func newHome(t *testing.T) string {
	t.Helper()
	home, err := os.MkdirTemp("/tmp", "ringd home")
	if err == nil {
		err = os.Chmod(home, 0o777)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := os.RemoveAll(home); err != nil {
			t.Error(err)
		}
	})
	return home
}

// asUser runs a script in the home folder, with a bare environment and not as root.
func asUser(t *testing.T, home, script string, args ...string) testbed.Result {
	t.Helper()
	command := []string{"env", "-i", "-C", home, "HOME=" + home, "PATH=/usr/bin:/bin", "sh", "-ec", script, "sh"}
	if os.Geteuid() == 0 {
		command = append([]string{testbed.Tool(t, "setpriv"), "--reuid", nobody, "--regid", nobody, "--clear-groups"}, command...)
	}
	return testbed.Command{Args: append(command, args...)}.MustRun(t)
}

func checkProgram(t *testing.T, home, prefix string) {
	t.Helper()
	result := asUser(t, home, `PATH=$1/bin:$PATH; ringd version; ringd run -n 4 --nodes 2 -- ringd bench --once --json --sizes 8,4M`, prefix)
	if strings.Count(result.Stdout, `"wrong":0`) != 2 || !strings.HasPrefix(result.Stdout, "ringd v0.0.1-test,") {
		t.Error(result)
	}
	asUser(t, home, `bash -ec '. "$0"; complete -p ringd' "$1/share/bash-completion/completions/ringd"`, prefix)
}

// checkLibrary builds a C program through pkg-config. The library must find the daemon's program without PATH.
func checkLibrary(t *testing.T, home, prefix string) {
	t.Helper()
	testbed.Tool(t, "cc")
	testbed.Tool(t, "pkg-config")
	source, err := os.ReadFile("testdata/sum.c")
	if err != nil {
		t.Fatal(err)
	}
	result := asUser(t, home, `printf %s "$2" >sum.c
		eval "cc -o sum sum.c $(PKG_CONFIG_PATH=$1/lib/pkgconfig pkg-config --cflags --libs ringd)"
		export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 RINGD_JOB=$$
		RANK=0 ./sum & RANK=1 ./sum; wait $!`, prefix, string(source))
	if !slices.Equal(result.Lines(), []string{"rank 0: 3", "rank 1: 3"}) {
		t.Error(result)
	}
	// A shell has the layer for MPI, and no Go.
	asUser(t, home, `"$1/bin/ringd" run -n 1 --watch -- sh -ec 'grep -q libringd-mpi /proc/$$/maps && ! grep libringd.so /proc/$$/maps &&
		test -f "$PYTHONPATH/jax_plugins/ringd_cpu/__init__.py"'`, prefix)
}

const version = "VERSION=v0.0.1-test"

func TestInstall(t *testing.T) {
	home := newHome(t)
	runMake(t, "install", version, "DESTDIR="+home, "PREFIX=/staged")
	prefix := filepath.Join(home, "moved")
	if err := os.Rename(filepath.Join(home, "staged"), prefix); err != nil {
		t.Fatal(err)
	}
	checkProgram(t, home, prefix)
	checkLibrary(t, home, prefix)
}

func TestInstallWithoutACCompiler(t *testing.T) {
	home := newHome(t)
	runMake(t, "install", version, "PREFIX="+home, "CC=no-such-compiler")
	checkProgram(t, home, home)
	checkLoadsOnOldGlibc(t, home+"/bin/ringd", runtime.GOARCH)
}

func TestDist(t *testing.T) {
	if result := (testbed.Command{Args: []string{testbed.Root(t) + "/scripts/fetch-tool", "zig"}, Timeout: 5 * time.Minute}).Run(t); result.Code != 0 {
		testbed.Missing(t, "zig: "+result.Stderr)
	}
	home := newHome(t)
	runMake(t, "dist", version, "DIST="+home)
	for _, arch := range []string{"amd64", "arm64"} {
		t.Run(arch, func(t *testing.T) {
			prefix := filepath.Join(home, "ringd-v0.0.1-test-linux-"+arch)
			asUser(t, home, `tar -xzf "$1.tar.gz"`, prefix)
			checkLoadsOnOldGlibc(t, prefix+"/bin/ringd", arch)
			for _, library := range []string{"libringd.so", "libringd-mpi.so", "libringd-jax.so"} {
				checkLoadsOnOldGlibc(t, prefix+"/lib/"+library, arch)
			}
			switch arch {
			case runtime.GOARCH:
				checkProgram(t, home, prefix)
				checkLibrary(t, home, prefix)
			case "arm64":
				checkUnderQemu(t, home, prefix)
			}
		})
	}
}

func checkUnderQemu(t *testing.T, home, prefix string) {
	t.Helper()
	const libraries = "/usr/aarch64-linux-gnu"
	qemu := testbed.Tool(t, "qemu-aarch64")
	testbed.Tool(t, libraries+"/lib/ld-linux-aarch64.so.1")
	result := asUser(t, home, `printf '#!/bin/sh\nexec "%s" -L "%s" "%s" "$@"\n' "$@" >ringd; chmod +x ringd
		./ringd run -n 2 --nodes 2 --binary "$PWD/ringd" -- ./ringd bench --once --json --sizes 8,1M`, qemu, libraries, prefix+"/bin/ringd")
	if strings.Count(result.Stdout, `"wrong":0`) != 2 {
		t.Error(result)
	}
}

// checkLoadsOnOldGlibc reads what a file demands of the dynamic loader.
func checkLoadsOnOldGlibc(t *testing.T, path, arch string) {
	t.Helper()
	file, err := elf.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = file.Close() }()
	if want := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[arch]; file.Machine != want {
		t.Errorf("%s is for %v, not %v", path, file.Machine, want)
	}
	symbols, err := file.ImportedSymbols()
	if err != nil {
		t.Fatal(err)
	}
	for _, symbol := range symbols {
		if rest, versioned := strings.CutPrefix(symbol.Version, "GLIBC_2."); versioned {
			if minor, err := strconv.Atoi(strings.Split(rest, ".")[0]); err != nil || minor > oldestGlibc {
				t.Errorf("%s needs %s of %s", path, symbol.Name, symbol.Version)
			}
		}
	}
	libraries, err := file.ImportedLibraries()
	if err != nil {
		t.Fatal(err)
	}
	for _, library := range libraries {
		if !slices.Contains([]string{"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "libresolv.so.2", "librt.so.1"}, library) &&
			!strings.HasPrefix(library, "ld-linux") {
			t.Errorf("%s needs %s, which is not part of glibc", path, library)
		}
	}
}
