package promise

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

func TestPython(t *testing.T) {
	// torch would load the entry point of the installed ringd, which the tree under test may lack.
	result := testbed.Command{Args: []string{testbed.Cached(t, "venv/bin/python"), "testdata/describe.py"},
		Env: []string{"PYTHONPATH=" + tree(t) + "/client/python", "TORCH_DEVICE_BACKEND_AUTOLOAD=0"}}.MustRun(t)
	var found facts
	check(t, json.Unmarshal([]byte(result.Stdout), &found))
	found.compare(t, "python.json", func(name, was, is string) bool {
		// A call may come to require fewer arguments.
		isNew := func(parameter string) bool { return !slices.Contains(strings.Fields(was), parameter) }
		return strings.HasSuffix(name, " requires") && !slices.ContainsFunc(strings.Fields(is), isNew)
	})
}
