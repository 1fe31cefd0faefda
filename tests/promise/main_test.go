// Package promise compares this tree with the record of what the last release offered in its manual, its C header and
// its examples. Additions pass, and all other changes fail.
package promise

import (
	"cmp"
	"flag"
	"os"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

const record = "testdata/record/"

var release = flag.String("release", "", "write the record anew from the tree in this `folder`")

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

// tree returns the folder to look at.
func tree(t *testing.T) string { return cmp.Or(*release, testbed.Root(t)) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
