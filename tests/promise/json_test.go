package promise

import (
	"cmp"
	"go/ast"
	"go/types"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/tools/go/packages"
	"golang.org/x/tools/go/types/typeutil"
)

// The fields come from the type that each command's file encodes, since no single run shows them all.
func TestJSON(t *testing.T) {
	program, found := load(t, packages.NeedTypes|packages.NeedSyntax|packages.NeedTypesInfo, "./cmd/ringd")[0], facts{}
	for _, file := range program.Syntax {
		command := strings.TrimSuffix(filepath.Base(program.Fset.File(file.Pos()).Name()), ".go")
		for node := range ast.Preorder(file) {
			if call, ok := node.(*ast.CallExpr); ok {
				if callee := typeutil.StaticCallee(program.TypesInfo, call); callee != nil && callee.FullName() == "(*encoding/json.Encoder).Encode" {
					addJSON(found, command+" --json ", program.TypesInfo.TypeOf(call.Args[0]))
				}
			}
		}
	}
	found.compare(t, "json.txt", nil)
}

func addJSON(found facts, path string, t types.Type) {
	switch t := t.Underlying().(type) {
	case *types.Pointer:
		addJSON(found, path, t.Elem())
	case *types.Slice:
		addJSON(found, path+"[]", t.Elem())
	case *types.Struct:
		for i := range t.NumFields() {
			if name, _, _ := strings.Cut(reflect.StructTag(t.Tag(i)).Get("json"), ","); name != "-" && t.Field(i).Exported() {
				addJSON(found, path+"."+cmp.Or(name, t.Field(i).Name()), t.Field(i).Type())
			}
		}
	default:
		// JSON does not show a number's width.
		found[path] = strings.TrimRight(strings.TrimPrefix(t.String(), "u"), "0123456789")
	}
}
