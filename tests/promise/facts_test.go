package promise

import (
	"encoding/json"
	"maps"
	"os"
	"slices"
	"testing"
)

// facts maps each promised thing to a description of it.
type facts map[string]string

// compare fails for each recorded fact that is gone or has changed. A change passes if allowed is set and accepts it.
func (found facts) compare(t *testing.T, file string, allowed func(name, was, is string) bool) {
	t.Helper()
	if *release != "" {
		text, err := json.MarshalIndent(found, "", "\t")
		check(t, err)
		check(t, os.WriteFile(record+file, append(text, '\n'), 0o644))
	}
	text, err := os.ReadFile(record + file)
	check(t, err)
	var recorded facts
	check(t, json.Unmarshal(text, &recorded))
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
