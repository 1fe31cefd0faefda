package supervise

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// The layers for MPI and JAX lie beside libringd.so: with the program in a checkout or a wheel, and otherwise in ../lib.
const mpiLayer, jaxPlugins = "libringd-mpi.so", "ringd-jax"

// addLayers has the child load them, and reports whether it has found them. They do nothing in a process that starts neither MPI nor JAX.
func (e environment) addLayers() bool {
	program, _ := os.Executable() // without /proc, none is found
	for _, place := range []string{".", "../lib"} {
		folder := filepath.Join(filepath.Dir(program), place)
		library := filepath.Join(folder, mpiLayer)
		if _, err := os.Stat(library); err != nil || !filepath.IsAbs(folder) || strings.Contains(folder, ":") {
			continue
		}
		if strings.Contains(folder, " ") { // which would end a path in LD_PRELOAD
			library = mpiLayer
			e.extend("LD_LIBRARY_PATH", folder, -1)
		}
		// It hands each call on, so a profiler that the user has preloaded still sees those that MPI carries.
		e.extend("LD_PRELOAD", library, 0)
		e.extend("PYTHONPATH", filepath.Join(folder, jaxPlugins), -1)
		return true
	}
	return false
}

// extend adds a path to a list that lacks it: at the start, or with a place of -1 at the end.
func (e environment) extend(name, path string, place int) {
	var paths []string
	if e[name] != "" {
		paths = strings.Split(e[name], ":")
	}
	if place < 0 {
		place = len(paths)
	}
	if !slices.Contains(paths, path) {
		e[name] = strings.Join(slices.Insert(paths, place, path), ":")
	}
}
