package promise

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
)

// facts maps each promised thing to a description of it. As text, each is a line "name: description".
type facts map[string]string

func parse(text string) facts {
	parsed := facts{}
	for line := range strings.Lines(text) {
		name, description, _ := strings.Cut(strings.TrimSpace(line), ": ")
		parsed[name] = description
	}
	return parsed
}

// compare fails for each recorded fact that is gone or has changed. A change passes if allowed is set and accepts it.
func (found facts) compare(t *testing.T, file string, allowed func(name, was, is string) bool) {
	t.Helper()
	if *release != "" {
		var text []byte
		for _, name := range slices.Sorted(maps.Keys(found)) {
			text = fmt.Appendf(text, "%s: %s\n", name, found[name])
		}
		check(t, os.WriteFile(record+file, text, 0o644))
	}
	text, err := os.ReadFile(record + file)
	check(t, err)
	recorded := parse(string(text))
	if len(recorded) == 0 {
		t.Fatalf("%s records nothing", file)
	}
	for _, name := range slices.Sorted(maps.Keys(recorded)) {
		was := recorded[name]
		if is, ok := found[name]; !ok {
			t.Errorf("%s: removed (was: %s)", name, was)
		} else if is != was && (allowed == nil || !allowed(name, was, is)) {
			t.Errorf("%s: changed from %q to %q", name, was, is)
		}
	}
}
