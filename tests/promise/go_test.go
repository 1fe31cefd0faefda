package promise

import (
	"fmt"
	"go/types"
	"os"
	"regexp"
	"testing"

	"golang.org/x/tools/go/packages"
)

// The manual tells a program to import these two packages. No other is promised.
func TestGo(t *testing.T) {
	found := facts{}
	for _, p := range load(t, packages.NeedTypes, "./client", "./client/cuda") {
		for _, name := range p.Types.Scope().Names() {
			addGo(found, p.Name+".", p.Types.Scope().Lookup(name))
		}
	}
	found.compare(t, "go.txt", nil)
}

func addGo(found facts, prefix string, object types.Object) {
	if !object.Exported() {
		return
	}
	name := prefix + object.Name()
	switch object := object.(type) {
	case *types.Const:
		found[name] = fmt.Sprintf("const %s = %s", spell(object.Type()), object.Val())
	case *types.TypeName:
		found[name] = "type " + spell(object.Type().Underlying())
		if fields, ok := object.Type().Underlying().(*types.Struct); ok {
			found[name] = "type struct"
			for field := range fields.Fields() {
				// A type that is defined as an internal one promises none of that one's fields.
				if field.Pkg() == object.Pkg() {
					addGo(found, name+".", field)
				}
			}
		}
		for method := range types.NewMethodSet(types.NewPointer(object.Type())).Methods() {
			addGo(found, name+".", method.Obj())
		}
	default:
		found[name] = spell(object.Type())
	}
}

var parameterName = regexp.MustCompile(`(\(|, )\w+ `)

// spell leaves out the names of parameters, on which no caller can depend.
func spell(t types.Type) string {
	return parameterName.ReplaceAllString(types.TypeString(t, (*types.Package).Name), "$1")
}

func load(t *testing.T, mode packages.LoadMode, patterns ...string) []*packages.Package {
	t.Helper()
	loaded, err := packages.Load(&packages.Config{Mode: mode | packages.NeedName, Dir: tree(t), Env: append(os.Environ(), "CGO_ENABLED=0"),
		BuildFlags: []string{"-buildvcs=false"}}, patterns...)
	check(t, err)
	if packages.PrintErrors(loaded) > 0 {
		t.Fatalf("cannot load %q", patterns)
	}
	return loaded
}
