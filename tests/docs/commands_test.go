package docs_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

const buildTimeout = 10 * time.Minute

var comment = regexp.MustCompile(`(^|\s)#.*`)

// commands leaves out comments, and a console's output.
func (b block) commands() (commands []string) {
	for line := range strings.Lines(strings.ReplaceAll(b.Text, "\\\n", "")) {
		line, prompted := strings.CutPrefix(line, "$ ")
		line = strings.TrimSpace(comment.ReplaceAllString(line, ""))
		if line != "" && (prompted || b.Language == "sh") {
			commands = append(commands, line)
		}
	}
	return commands
}

// A desk is the folder in which a reader types: a checkout, as far as the pages use it, with ./trainer built.
type desk struct {
	folder string
	env    []string
}

func newDesk(t *testing.T) *desk {
	t.Helper()
	d := &desk{folder: testbed.Folder(t)}
	d.env = []string{"PATH=" + d.path("bin") + ":" + os.Getenv("PATH")}
	must(t, os.Mkdir(d.path("bin"), 0o755))
	must(t, os.Link(testbed.Ringd(t), d.path("bin/ringd")))
	must(t, os.Link(testbed.Build(t, "./examples/trainer"), d.path("trainer")))
	must(t, os.Symlink(filepath.Join(testbed.Root(t), "examples"), d.path("examples")))
	return d
}

func (d *desk) path(name string) string { return filepath.Join(d.folder, name) }

func (d *desk) shell(t *testing.T, script string) testbed.Command {
	return testbed.Command{Args: []string{"env", "-C", d.folder, testbed.Tool(t, "bash"), "-exo", "pipefail", "-c", script}, Env: d.env}
}

var (
	libraryMutex sync.Mutex
	// builtLibrary is the folder of libringd.so.1, once a test has needed it.
	builtLibrary string
)

func library(t *testing.T) string {
	t.Helper()
	testbed.Tool(t, "cc")
	libraryMutex.Lock()
	defer libraryMutex.Unlock()
	if builtLibrary == "" {
		folder := testbed.Folder(t)
		testbed.Command{Args: []string{testbed.Root(t) + "/client/c/build", folder}, Env: []string{"GPU=0"}, Timeout: buildTimeout}.MustRun(t)
		builtLibrary = folder
	}
	return filepath.Join(builtLibrary, "libringd.so.1")
}

// installLibrary makes the desk a prefix that pkg-config knows.
func (d *desk) installLibrary(t *testing.T) {
	t.Helper()
	testbed.Tool(t, "pkg-config")
	d.env = append(d.env, "PKG_CONFIG_PATH="+d.path("lib/pkgconfig"), "library="+library(t), "source="+testbed.Root(t)+"/client/c")
	d.shell(t, `mkdir -p include lib/pkgconfig; ln "$library" lib; ln -s libringd.so.1 lib/libringd.so
		cp "$source/ringd.h" include; cp "$source/ringd.pc" lib/pkgconfig`).MustRun(t)
}

// A block is one script, so that its lines can depend on each other. Whatever has no excuse must succeed.
func TestCommands(t *testing.T) {
	t.Parallel()
	for _, b := range blocks(t, "sh", "console") {
		if commands := slices.DeleteFunc(b.commands(), isExcused); len(commands) > 0 {
			t.Run(strings.TrimPrefix(b.String(), "docs/"), func(t *testing.T) { runScript(t, strings.Join(commands, "\n")) })
		}
	}
}

func runScript(t *testing.T, script string) {
	d, has := newDesk(t), func(pattern string) bool { return regexp.MustCompile("(?m)" + pattern).MatchString(script) }
	if has(`pkg-config`) {
		d.installLibrary(t)
	}
	if has(`^mpirun`) {
		// Debian's mpirun may be either MPI's.
		must(t, os.Symlink(testbed.Tool(t, "mpirun.openmpi"), d.path("bin/mpirun")))
		d.env = append(d.env, "OMPI_MCA_hwloc_base_binding_policy=none")
	}
	command := d.shell(t, script)
	if has(`^(srun|mpirun|sbatch)`) {
		// The allocation gives mpirun its hosts, and stands for a batch job.
		if has(`^mpirun|--overlap`) {
			command.Args = append([]string{"salloc", "-N3", "--ntasks-per-node=2"}, command.Args...)
		}
		// A step in the background would hold a pipe open.
		logged := append([]string{"sh", "-c", `"$@" >"$0" 2>&1; code=$?; cat "$0"; exit $code`, d.path("log")}, command.Args...)
		command = testbed.Up(t).On("head", logged...)
		command.Env = append(command.Env, d.env...)
	}
	if result := command.Run(t); result.Code != 0 {
		t.Errorf("%v\nFix the page or the program. If another test runs this command, say so in elsewhere_test.go.", result)
	}
}
