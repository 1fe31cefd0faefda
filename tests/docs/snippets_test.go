package docs_test

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"text/template"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

// frame puts a language's blocks into one program, which declares the names that they take for granted.
func (d *desk) frame(t *testing.T, language string) []block {
	t.Helper()
	snippets := blocks(t, language)
	source, err := template.ParseFiles("testdata/snippets." + language + ".tmpl")
	must(t, err)
	file, err := os.Create(d.path("snippets." + language))
	must(t, err)
	must(t, errors.Join(source.Execute(file, snippets), file.Close()))
	return snippets
}

// runOnTwoRanks wants each rank to print the place of each snippet that it has finished.
func (d *desk) runOnTwoRanks(t *testing.T, program string, snippets []block) {
	t.Helper()
	command := d.shell(t, "ringd run -n 2 -- "+program)
	command.Timeout = 3 * time.Minute
	result := command.MustRun(t)
	for _, b := range snippets {
		if strings.Count(result.Stdout, b.String()+"\n") != 2 {
			t.Fatalf("%v did not finish on both ranks: %v", b, result)
		}
	}
}

func TestGoSnippets(t *testing.T) {
	t.Parallel()
	d := newDesk(t)
	snippets := d.frame(t, "go")
	testbed.Command{Args: []string{"go", "build", "-C", testbed.Root(t), "-o", d.path("snippets"), d.path("snippets.go")},
		Env: []string{"CGO_ENABLED=0"}, Timeout: buildTimeout}.MustRun(t)
	d.runOnTwoRanks(t, "./snippets", snippets)
}

func TestCSnippets(t *testing.T) {
	t.Parallel()
	d := newDesk(t)
	d.installLibrary(t)
	snippets := d.frame(t, "c")
	d.shell(t, "cc -std=c99 -Wall -Werror -o snippets snippets.c $(pkg-config --cflags --libs ringd)").MustRun(t)
	d.runOnTwoRanks(t, "./snippets", snippets)
}

func TestPythonSnippets(t *testing.T) {
	t.Parallel()
	root := testbed.Root(t)
	// make test comes to this before the Python tests, which then find the packages installed.
	if result := (testbed.Command{Args: []string{testbed.Tool(t, "make"), "-C", root, "venv"}, Timeout: buildTimeout}).Run(t); result.Code != 0 {
		testbed.Missing(t, "the Python packages of make venv: "+result.Stderr)
	}
	// A copy that is laid out as the wheel is, so that a stale library in the checkout's bin plays no part.
	d := newDesk(t)
	must(t, os.CopyFS(d.path("ringd"), os.DirFS(filepath.Join(root, "client/python/ringd"))))
	must(t, os.Mkdir(d.path("ringd/lib"), 0o755))
	must(t, os.Link(library(t), d.path("ringd/lib/libringd.so.1")))

	snippets := blocks(t, "python")
	text, err := json.Marshal(snippets)
	must(t, err)
	d.env = append(d.env, "PYTHONPATH="+d.folder, "OMP_NUM_THREADS=1", "CUDA_VISIBLE_DEVICES=", "SNIPPETS="+string(text),
		"PYTHONDONTWRITEBYTECODE=", "python="+testbed.Cached(t, "venv/bin/python"), "frame="+root+"/tests/docs/testdata/snippets.py")
	d.runOnTwoRanks(t, `"$python" "$frame"`, snippets)
}
