// Package docs_test runs the commands and the code that README.md and docs/ show, and follows their links.
package docs_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

// A page is a Markdown file, named from the root.
type page struct {
	name string
	// prose has all the file's lines, with those of fenced blocks left empty.
	prose  []string
	blocks []block
}

// A block is fenced text. Line is the number of its first line after the fence.
type block struct {
	Page, Language, Text string
	Line                 int
}

func (b block) String() string { return fmt.Sprintf("%s:%d", b.Page, b.Line) }

func read(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(testbed.Root(t), name))
	must(t, err)
	return string(text)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readPage(t *testing.T, name string) page {
	t.Helper()
	p := page{name: name}
	var open *block
	for i, line := range strings.Split(read(t, name), "\n") {
		language, isFence := strings.CutPrefix(strings.TrimSpace(line), "```")
		p.prose = append(p.prose, "")
		switch {
		case isFence && open == nil:
			open = &block{Page: name, Language: language, Line: i + 2}
			// A block with no language is output or a drawing.
			if !slices.Contains([]string{"", "sh", "console", "go", "c", "python"}, language) {
				t.Errorf("%v: nothing runs a block of %q", open, language)
			}
		case isFence:
			p.blocks, open = append(p.blocks, *open), nil
		case open != nil:
			open.Text += line + "\n"
		default:
			p.prose[i] = line
		}
	}
	if open != nil {
		t.Fatalf("%v: the block never ends", open)
	}
	return p
}

func pages(t *testing.T) []page {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(testbed.Root(t), "docs", "*.md"))
	must(t, err)
	all := []page{readPage(t, "README.md")}
	for _, path := range paths {
		all = append(all, readPage(t, "docs/"+filepath.Base(path)))
	}
	return all
}

func blocks(t *testing.T, languages ...string) (found []block) {
	t.Helper()
	for _, p := range pages(t) {
		for _, b := range p.blocks {
			if slices.Contains(languages, b.Language) {
				found = append(found, b)
			}
		}
	}
	if found == nil {
		t.Fatalf("found no block of %q", languages)
	}
	return found
}
