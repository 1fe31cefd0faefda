package testdriver

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

const libraryName = "libcuda.so.1"

var compilerFlags = []string{
	"-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-Wall", "-Wno-unknown-pragmas",
	"-ffp-contract=off", "-fno-strict-aliasing", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error",
	"-Wl,-Bsymbolic", "-Wl,-soname," + libraryName,
}

// Build returns a folder in the cache that holds libcuda.so.1, and compiles it there unless the
// sources are unchanged. It needs g++, and a working directory inside the repository.
func Build() (string, error) {
	goMod, err := output("go", "env", "GOMOD")
	if err != nil {
		return "", err
	}
	root := filepath.Dir(goMod)
	include, err := output(filepath.Join(root, "scripts", "cuda-header"))
	if err != nil {
		return "", err
	}
	sources, digest, err := readSources(filepath.Join(root, "internal", "gpu"))
	if err != nil {
		return "", err
	}
	folder := filepath.Join(filepath.Dir(include), "testdriver", digest)
	if _, err := os.Stat(filepath.Join(folder, libraryName)); err == nil {
		return folder, nil
	}
	return folder, compile(folder, include, sources)
}

// readSources returns the files to compile, and a digest of everything that goes into the library.
func readSources(gpu string) (sources []string, digest string, err error) {
	contents := []byte(strings.Join(compilerFlags, " "))
	for _, pattern := range []string{"testdriver/src/*", "kernels/*.cu*"} {
		names, _ := fs.Glob(os.DirFS(gpu), pattern) // fails only on a bad pattern
		for _, name := range names {
			path := filepath.Join(gpu, name)
			text, err := os.ReadFile(path)
			if err != nil {
				return nil, "", err
			}
			contents = append(contents, text...)
			if filepath.Ext(path) == ".cc" {
				sources = append(sources, path)
			}
		}
	}
	sum := sha256.Sum256(contents)
	return sources, fmt.Sprintf("%x", sum[:8]), nil
}

// compile renames its result into place, because several test processes may get here at once.
func compile(folder, include string, sources []string) (err error) {
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	scratch, err := os.MkdirTemp(folder, "partial")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(scratch)) }()
	built := filepath.Join(scratch, libraryName)
	if _, err := output("g++", slices.Concat(compilerFlags, []string{"-I", include, "-o", built}, sources)...); err != nil {
		return err
	}
	return os.Rename(built, filepath.Join(folder, libraryName))
}

func output(program string, arguments ...string) (string, error) {
	var complaints bytes.Buffer
	command := exec.Command(program, arguments...)
	command.Stderr = &complaints
	text, err := command.Output()
	if err != nil {
		return "", fmt.Errorf("cannot build the test driver: %s: %w\n%s", program, err, &complaints)
	}
	return strings.TrimSpace(string(text)), nil
}
