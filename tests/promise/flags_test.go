package promise

import (
	"cmp"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

var (
	commandLine = regexp.MustCompile(`(?m)^  (\w[\w-]*) `)
	// The groups are the shorthand, the name, the argument, and the description with its further lines.
	flagLines   = regexp.MustCompile(`(?m)^  (?:(-\w), |    )(--[\w-]+)(\S* ?\S*)  (.*(?:\n {7,}.*)*)`)
	defaultText = regexp.MustCompile(`\(default (.*)\)$`)
)

func TestFlags(t *testing.T) {
	// testbed.Ringd can build only this tree.
	ringd := t.TempDir() + "/ringd"
	testbed.Command{Args: []string{"go", "build", "-C", tree(t), "-buildvcs=false", "-o", ringd, "./cmd/ringd"},
		Env: []string{"CGO_ENABLED=0"}, Timeout: 10 * time.Minute}.MustRun(t)

	_, commands, _ := strings.Cut(testbed.Command{Args: []string{ringd, "--help"}}.MustRun(t).Stdout, "Commands:\n")
	commands, _, _ = strings.Cut(commands, "\n\n")
	found := facts{}
	for _, command := range commandLine.FindAllStringSubmatch(commands, -1) {
		found["ringd "+command[1]] = "command"
		help := testbed.Command{Args: []string{ringd, command[1], "--help"}}.MustRun(t).Stdout
		for _, flag := range flagLines.FindAllStringSubmatch(help, -1) {
			name := "ringd " + command[1] + " " + flag[2]
			found[name] = "takes " + cmp.Or(strings.TrimSpace(flag[3]), "nothing")
			if value := defaultText.FindStringSubmatch(strings.Join(strings.Fields(flag[4]), " ")); value != nil {
				found[name] += ", default " + strings.Trim(value[1], `"`)
			}
			if flag[1] != "" {
				found[name+" shorthand"] = flag[1]
			}
		}
	}
	found.compare(t, "flags.txt", func(name, was, is string) bool {
		// This default differs from the release's on purpose, because watching must delay no call.
		return strings.HasSuffix(name, " --watch-compare") && is == strings.Replace(was, "default before", "default behind", 1)
	})
}
