package promise

import (
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

// The names come from the source, since a daemon serves some only after a fault or with a peer.
func TestMetrics(t *testing.T) {
	grep := testbed.Command{Args: []string{"grep", "-rhoE", "--include=*.go", "--exclude=*_test.go", `"ringd_\w+"`, tree(t) + "/daemon"}}
	found := facts{}
	for _, name := range grep.MustRun(t).Lines() {
		found[strings.Trim(name, `"`)] = "metric"
	}
	found.compare(t, "metrics.json", nil)
}
