package source

import (
	"errors"
	"flag"
	"fmt"
	"go/ast"
	"go/format"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/internal/wire"
)

const record = "testdata/protocol.txt"

var update = flag.Bool("update", false, "record the protocol of a wire.Version that has been raised")

// binary lists the packages, and single files, whose types and constants lie in the window or cross a link as they are.
var binary = []string{"internal/data/shm/window.go", "internal/data/shm/mailbox.go", "internal/data/shm/gpu.go", "internal/data/shm/spans.go",
	"internal/data/plan/", "internal/data/kernel/types.go", "ring/frame.go", "ring/program.go", "transport/handshake.go", "daemon/internal/mesh/frame.go"}

// describeProtocol prints those declarations, and every struct that msgpack encodes, one to a line.
func describeProtocol(t *testing.T) string {
	var lines []string
	root := os.DirFS(testbed.Root(t))
	for _, name := range binary {
		if _, err := fs.Stat(root, path.Clean(name)); err != nil {
			t.Errorf("a part of the protocol has moved out of sight: %v", err)
		}
	}
	err := fs.WalkDir(root, ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") || strings.HasPrefix(name, "tests/") {
			return err
		}
		source, err := fs.ReadFile(root, name)
		if err != nil {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, source, 0)
		isBinary := slices.ContainsFunc(binary, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
		ast.Inspect(file, func(node ast.Node) bool {
			if declaration, ok := node.(*ast.GenDecl); ok && (declaration.Tok == token.TYPE || declaration.Tok == token.CONST) {
				var text strings.Builder
				err = errors.Join(err, format.Node(&text, token.NewFileSet(), declaration))
				if isBinary || strings.Contains(text.String(), "msgpack:") {
					lines = append(lines, file.Name.Name+": "+strings.Join(strings.Fields(text.String()), " "))
				}
			}
			return true
		})
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n") + "\n"
}

func TestAChangeOfProtocolRaisesItsVersion(t *testing.T) {
	recorded, err := os.ReadFile(record)
	if err != nil {
		t.Fatal(err)
	}
	oldVersion, old, _ := strings.Cut(string(recorded), "\n")
	version, now := fmt.Sprint("version ", wire.Version), describeProtocol(t)
	switch {
	case version == oldVersion && now != old:
		changed := slices.DeleteFunc(strings.Split(now, "\n"), func(line string) bool { return strings.Contains(old, line+"\n") })
		t.Errorf("the protocol has changed, so raise wire.Version:\n%s", strings.Join(changed, "\n"))
	case version == oldVersion:
	case !*update:
		t.Errorf("%s is new; record it with: go test ./tests/source -update", version)
	default:
		if err := os.WriteFile(record, []byte(version+"\n"+now), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}
