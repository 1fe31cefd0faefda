package main

import (
	"debug/elf"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

func TestLibrary(t *testing.T) {
	testbed.Tool(t, "pkg-config")
	testbed.Tool(t, "strace")
	root, prefix := testbed.Root(t), t.TempDir()
	shell := func(t *testing.T, script string) testbed.Result {
		t.Helper()
		return testbed.Command{Args: []string{"sh", "-ec", script}, Timeout: 10 * time.Minute, Env: []string{"root=" + root, "prefix=" + prefix,
			"ringd=" + testbed.Ringd(t), "PKG_CONFIG_PATH=" + prefix + "/lib/pkgconfig", "RINGD_INTERFACE=lo"}}.MustRun(t)
	}
	shell(t, `GPU=0 "$root/client/c/build" "$prefix/lib"
		cd "$prefix" && mkdir bin include lib/pkgconfig && ln -s libringd.so.1 lib/libringd.so
		cp "$ringd" bin && cp "$root/client/c/ringd.h" include && cp "$root/client/c/ringd.pc" lib/pkgconfig`)
	const compile = `cd "$prefix"; build() { cc -std=c99 -Wall -Wextra -Werror -pthread "$root/$1" $(pkg-config --cflags --libs ringd); }; `

	for _, program := range []struct {
		name, script string
		want         []string
	}{
		{"example", `build examples/c/all_reduce.c; "$ringd" run -n 2 -- ./a.out`, []string{"rank 0 of 2: sum 3, 0 wrong", "rank 1 of 2: sum 3, 0 wrong"}},
		{"example finds its own daemon", `build examples/c/all_reduce.c; ./a.out`, []string{"rank 0 of 1: sum 1, 0 wrong"}},
		{"example where fallocate takes no mode", `build examples/c/all_reduce.c; strace -fqq -b execve -o /dev/null -e trace=fallocate -e inject=fallocate:error=EOPNOTSUPP ./a.out`,
			[]string{"rank 0 of 1: sum 1, 0 wrong"}},
		{"a good guest", `build client/c/testdata/guest.c; ulimit -Sn 300; RANK=1 WORLD_SIZE=2 RINGD_JOB=guest$$ MASTER_ADDR=127.0.0.1 RINGD_DEAD_AFTER=1s ./a.out &
			RANK=0 WORLD_SIZE=2 RINGD_JOB=guest$$ MASTER_ADDR=127.0.0.1 RINGD_DEAD_AFTER=1s ./a.out; wait $!`, []string{"rank 0 is as it was", "rank 1 is as it was"}},
		{"api", `build client/c/testdata/api.c; timeout 60 "$ringd" run -n 3 --nodes 2 -- ./a.out`, []string{"rank 0 passed", "rank 1 passed", "rank 2 passed"}},
	} {
		t.Run(program.name, func(t *testing.T) {
			if result := shell(t, compile+program.script); !slices.Equal(result.Lines(), program.want) {
				t.Errorf("want %q: %v", program.want, result)
			}
		})
	}
	t.Run("exports what the header declares", func(t *testing.T) {
		header, err := os.ReadFile("ringd.h")
		if err != nil {
			t.Fatal(err)
		}
		var declared []string
		for _, match := range regexp.MustCompile(`(?m)^\w.*[ *](ringd_\w+)\(`).FindAllSubmatch(header, -1) {
			declared = append(declared, string(match[1]))
		}
		for name := range strings.FieldsSeq("adopt_python check_group check_watch compare exit_if_mismatched expire follow look_at_sum " +
			"mpi_close mpi_drain mpi_explain mpi_open note serve_torch stand_in stepped timeout_ms watch") {
			declared = append(declared, "ringd_private_"+name)
		}
		slices.Sort(declared)
		if exported := exports(t, filepath.Join(prefix, "lib/libringd.so")); !slices.Equal(exported, declared) {
			t.Errorf("exported %q\ndeclared %q", exported, declared)
		}
	})
}

func exports(t *testing.T, path string) []string {
	t.Helper()
	library, err := elf.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = library.Close() }()
	if names, err := library.DynString(elf.DT_SONAME); err != nil || !slices.Equal(names, []string{"libringd.so.1"}) {
		t.Errorf("soname %q, error %v", names, err)
	}
	symbols, err := library.DynamicSymbols()
	if err != nil {
		t.Fatal(err)
	}
	var names []string
	for _, symbol := range symbols {
		if symbol.Section != elf.SHN_UNDEF && symbol.Section != elf.SHN_ABS {
			names = append(names, symbol.Name)
		}
	}
	slices.Sort(names)
	return names
}
