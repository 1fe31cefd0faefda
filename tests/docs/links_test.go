package docs_test

import (
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

var (
	link        = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading     = regexp.MustCompile(`^#+ (.+)`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

// anchors follows GitHub's rule.
func (p page) anchors() (anchors []string) {
	for _, line := range p.prose {
		if match := heading.FindStringSubmatch(line); match != nil {
			anchors = append(anchors, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
		}
	}
	return anchors
}

func TestLinksResolve(t *testing.T) {
	for _, p := range pages(t) {
		for i, line := range p.prose {
			for _, match := range link.FindAllStringSubmatch(line, -1) {
				if strings.Contains(match[1], "://") {
					continue
				}
				file, anchor, _ := strings.Cut(match[1], "#")
				target := p.name
				if file != "" {
					target = path.Join(path.Dir(p.name), file)
				}
				if !exists(t, target) {
					t.Errorf("%s:%d: there is no %s", p.name, i+1, target)
				} else if anchor != "" && !slices.Contains(readPage(t, target).anchors(), anchor) {
					t.Errorf("%s:%d: %s has no heading #%s", p.name, i+1, target, anchor)
				}
			}
		}
	}
}

func TestReadmeListsEveryPage(t *testing.T) {
	readme := read(t, "README.md")
	for _, p := range pages(t)[1:] {
		if !strings.Contains(readme, "]("+p.name+") |") {
			t.Errorf("the README's table lacks %s", p.name)
		}
	}
}

func exists(t *testing.T, name string) bool {
	_, err := os.Stat(filepath.Join(testbed.Root(t), name))
	return filepath.IsLocal(name) && err == nil
}

// The Python tests run the file, and a newcomer copies the README.
func TestReadmeShowsTheBatchScript(t *testing.T) {
	if !strings.Contains(read(t, "README.md"), "```\n"+read(t, "examples/spares/train.sbatch")+"```\n") {
		t.Error("the README's batch script differs from examples/spares/train.sbatch")
	}
}
