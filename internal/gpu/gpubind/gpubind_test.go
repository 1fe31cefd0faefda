package gpubind

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestPick(t *testing.T) {
	const unset = "unset"
	for _, c := range []struct {
		visible          string
		count, localRank int
		list             string
		want             Device
		problem          string
	}{
		{"1,3", 2, 1, "", Device{1, "3"}, ""},
		{"1,3", Uncounted, 2, "", Device{0, "1"}, ""},
		{"GPU-aa, GPU-bb", Uncounted, 1, "", Device{1, "GPU-bb"}, ""},
		{"MIG-aa", 1, 0, "", Device{0, "MIG-aa"}, ""},
		{"", Uncounted, 0, "", cpu, ""},
		{"-1", Uncounted, 0, "1,3", cpu, ""},
		{"2,-1,3", Uncounted, 1, "", Device{0, "2"}, ""},
		{"0,9", 1, 1, "", Device{0, "0"}, ""},
		{"0,1", 0, 1, "", cpu, ""},
		{"0", 1, 3, "", Device{0, "0"}, ""}, // --gpus-per-task=1
		{"0", 1, -1, "", Device{0, "0"}, ""},
		{unset, 0, 0, "", cpu, ""},
		{unset, 4, 1, "1,3", Device{3, "3"}, ""},
		{"4,5,6,7", 4, 0, "1, 3", Device{1, "5"}, ""},
		{"1,3", 2, 0, "1,3", cpu, "names GPU 3"},
		{unset, 0, 0, "1,x", cpu, "not a list of numbers"},
		{unset, 2, -1, "", cpu, "no local rank"},
	} {
		got, err := Pick(c.localRank, func(string) (string, bool) { return c.visible, c.visible != unset }, c.count, c.list)
		if got != c.want || (err != nil) != (c.problem != "") || err != nil && !strings.Contains(err.Error(), c.problem) {
			t.Errorf("%+v: got %+v, %v", c, got, err)
		}
	}
}

func TestOnlyGPUsAreCounted(t *testing.T) {
	folder := t.TempDir()
	for _, name := range []string{"nvidia0", "nvidia12", "nvidiactl", "nvidia-uvm"} {
		if err := os.WriteFile(filepath.Join(folder, name), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if got := countDeviceFiles(folder); got != 2 {
		t.Errorf("counted %d", got)
	}
}
