package promise

import (
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

func TestPython(t *testing.T) {
	// torch would load the entry point of the installed ringd, which the tree under test may lack.
	result := testbed.Command{Args: []string{testbed.Cached(t, "venv/bin/python"), "testdata/describe.py"},
		Env: []string{"PYTHONPATH=" + tree(t) + "/client/python", "TORCH_DEVICE_BACKEND_AUTOLOAD=0"}}.MustRun(t)
	parse(result.Stdout).compare(t, "python.txt", nil)
}
