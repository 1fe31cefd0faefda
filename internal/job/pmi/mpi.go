package pmi

import (
	"os"
	"strings"

	"github.com/ebitengine/purego"
)

// MPILibrary returns the path of an MPI library that this process has loaded, or "".
func MPILibrary() string {
	mappings, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return ""
	}
	for line := range strings.Lines(string(mappings)) {
		if strings.Contains(line, "/libmpi") {
			return strings.TrimSuffix(line[strings.IndexByte(line, '/'):], "\n")
		}
	}
	return ""
}

// hasStartedMPI reports whether this process has ever called MPI_Init.
func hasStartedMPI() bool {
	const onlyIfLoaded = 4
	path := MPILibrary()
	if path == "" {
		return false
	}
	// Python loads libraries into no global scope, so the symbol needs its library's handle.
	handle, err := purego.Dlopen(path, purego.RTLD_LAZY|onlyIfLoaded)
	if err != nil {
		return false
	}
	address, err := purego.Dlsym(handle, "MPI_Initialized")
	if err != nil {
		return false
	}
	var initialized func(flag *int32) int32
	purego.RegisterFunc(&initialized, address)
	var flag int32
	return initialized(&flag) == 0 && flag != 0
}
