package promise

import (
	"regexp"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

// The metrics come from the source, since a daemon serves some only after a fault or with a peer.
func TestMetrics(t *testing.T) {
	source := testbed.Command{Args: []string{"grep", "-rh", "--include=*.go", "--exclude=*_test.go", `"ringd_`, tree(t) + "/daemon"}}.MustRun(t).Stdout
	found := facts{}
	for _, metric := range regexp.MustCompile(`(?i)(counter|gauge|histogram)[^"\n]*"(ringd_\w+)"`).FindAllStringSubmatch(source, -1) {
		found[metric[2]] = strings.ToLower(metric[1])
	}
	found.compare(t, "metrics.txt", nil)
}
