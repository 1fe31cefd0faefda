// Package source checks the rules of the source tree itself.
package source

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

const module = "github.com/ringd/ringd/"

func TestImports(t *testing.T) {
	// The folders that start with a key must import nothing that starts with one of its values.
	noIO := []string{"net", "os", "sync", "context", "syscall", "log", "golang.org/x/sys", module + "daemon/internal/mesh", module + "internal/data/shm"}
	forbidden := map[string][]string{
		"internal/":               {module + "client", module + "daemon", module + "cmd"},
		"env":                     {module},
		"daemon":                  {module + "client", module + "internal/gpu"},
		"client/internal/engine":  {module + "client/internal/device", module + "client/internal/comm", module + "internal/gpu"},
		"client/internal/mail":    {module + "client/internal/engine"},
		"daemon/internal/launch":  noIO,
		"daemon/internal/epoch":   noIO,
		"daemon/internal/agree":   noIO,
		"daemon/internal/restart": noIO,
		"daemon/internal/roster":  noIO,
		"internal/diagnose":       noIO,
	}
	list := testbed.Command{Args: []string{"go", "list", "-C", testbed.Root(t), "-tags", "cuda", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./..."}}
	packages := list.MustRun(t).Stdout
	for folder := range forbidden {
		if !strings.Contains("\n"+packages, "\n"+module+folder) {
			t.Errorf("%s has no package, so its rule checks nothing", folder)
		}
	}
	for line := range strings.Lines(packages) {
		paths := strings.Fields(line)
		for folder, prefixes := range forbidden {
			for _, prefix := range prefixes {
				if strings.HasPrefix(paths[0], module+folder) && slices.ContainsFunc(paths[1:], func(p string) bool { return strings.HasPrefix(p, prefix) }) {
					t.Errorf("%s imports %s", paths[0], prefix)
				}
			}
		}
	}
}

func TestTheArchitecturePageListsEveryFolder(t *testing.T) {
	root := testbed.Root(t)
	page, err := os.ReadFile(filepath.Join(root, "docs/architecture.md"))
	if err != nil {
		t.Fatal(err)
	}
	for _, pattern := range []string{"internal/*", "internal/data/*", "client/internal/*", "daemon/internal/*", "cmd/ringd/internal/*"} {
		folders, _ := fs.Glob(os.DirFS(root), pattern)
		if pattern == "internal/*" && len(folders) > 12 {
			t.Errorf("internal has %d folders; a package with one user belongs under that user", len(folders))
		}
		for _, folder := range folders {
			if !bytes.Contains(page, []byte("`"+folder)) {
				t.Errorf("the page lacks %s", folder)
			}
		}
	}
}
