package promise

import (
	"bytes"
	"go/token"
	"go/types"
	"os"
	"regexp"
	"testing"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/gcexportdata"
	"golang.org/x/tools/go/packages"
)

// public lists the packages of the recorded release.
var public = []string{"./client", "./client/cuda", "./daemon", "./env", "./ring", "./transport"}

var (
	firstName      = regexp.MustCompile(`\w+`)
	typeChange     = regexp.MustCompile(`: changed from (.+) to (.+)`)
	internalFolder = regexp.MustCompile(`[\w./-]*/internal/(\w+/)*`)
)

func TestGo(t *testing.T) {
	var recorded, present []*types.Package
	imports := map[string]*types.Package{}
	for _, p := range load(t, packages.NeedTypes, public...) {
		file := record + p.Name + ".export"
		if *release != "" {
			var data bytes.Buffer
			check(t, gcexportdata.Write(&data, p.Fset, p.Types))
			check(t, os.WriteFile(file, data.Bytes(), 0o644))
		}
		data, err := os.ReadFile(file)
		check(t, err)
		old, err := gcexportdata.Read(bytes.NewReader(data), token.NewFileSet(), imports, p.PkgPath)
		check(t, err)
		recorded, present = append(recorded, old), append(present, p.Types)
	}

	now := exposed(present)
	for name, old := range exposed(recorded) {
		if now[name].Package == nil {
			t.Errorf("package %s: no public package exposes its types any more", name)
			continue
		}
		for _, change := range apidiff.Changes(old.Package, now[name].Package).Changes {
			promised := !isInternal(old.Package) || old.types[firstName.FindString(change.Message)]
			if promised && !change.Compatible && !isMove(change.Message) {
				t.Errorf("package %s: %s", name, change.Message)
			}
		}
	}
}

// isMove reports whether a type differs only in the folder of an internal package, which no user can name.
func isMove(message string) bool {
	sides := typeChange.FindStringSubmatch(message)
	return sides != nil && sides[1] != sides[2] && internalFolder.ReplaceAllString(sides[1], "") == internalFolder.ReplaceAllString(sides[2], "")
}

func load(t *testing.T, mode packages.LoadMode, patterns ...string) []*packages.Package {
	t.Helper()
	// -trimpath keeps this machine's folders out of the record.
	loaded, err := packages.Load(&packages.Config{Mode: mode | packages.NeedName, Dir: tree(t), Env: append(os.Environ(), "CGO_ENABLED=0"),
		BuildFlags: []string{"-trimpath", "-buildvcs=false"}}, patterns...)
	check(t, err)
	if packages.PrintErrors(loaded) > 0 {
		t.Fatalf("cannot load %q", patterns)
	}
	return loaded
}
