package promise

import (
	"go/types"
	"strings"
)

// exposure is a package, and those of its types that a user's program can get hold of.
type exposure struct {
	*types.Package
	types map[string]bool
}

// exposures has package names as keys, because an internal package may move.
type exposures map[string]exposure

func isInternal(p *types.Package) bool { return strings.Contains(p.Path(), "/internal/") }

// exposed returns the public packages, and the internal ones that they lead to. apidiff does not look into those by itself.
func exposed(public []*types.Package) exposures {
	all := exposures{}
	for _, p := range public {
		all[p.Name()] = exposure{p, map[string]bool{}}
	}
	for _, p := range public {
		for _, name := range p.Scope().Names() {
			all.object(p.Scope().Lookup(name))
		}
	}
	return all
}

func (all exposures) object(o types.Object) {
	if field, ok := o.(*types.Var); o.Exported() || ok && field.Embedded() {
		all.follow(o.Type())
	}
}

func (all exposures) follow(t types.Type) {
	switch t := types.Unalias(t).(type) {
	case *types.Named:
		for argument := range t.TypeArgs().Types() {
			all.follow(argument)
		}
		if all.add(t.Obj()) {
			all.follow(t.Underlying())
			for method := range t.Methods() {
				all.object(method)
			}
		}
	case *types.Struct:
		for field := range t.Fields() {
			all.object(field)
		}
	case *types.Interface:
		for method := range t.Methods() {
			all.object(method)
		}
	case *types.Signature:
		all.follow(t.Params())
		all.follow(t.Results())
	case *types.Tuple:
		for variable := range t.Variables() {
			all.follow(variable.Type())
		}
	case *types.Map:
		all.follow(t.Key())
		all.follow(t.Elem())
	case interface{ Elem() types.Type }:
		all.follow(t.Elem())
	}
}

// add reports whether the type is ringd's, and was not known yet.
func (all exposures) add(name *types.TypeName) bool {
	p := name.Pkg()
	if p == nil {
		return false
	}
	if _, ok := all[p.Name()]; !ok && isInternal(p) {
		all[p.Name()] = exposure{p, map[string]bool{}}
	}
	known := all[p.Name()]
	if known.Package != p || known.types[name.Name()] {
		return false
	}
	known.types[name.Name()] = true
	return true
}
