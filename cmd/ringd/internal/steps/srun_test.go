package steps

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
)

func filtered(input string, rejoins bool) (shown, heard, complaint string) {
	var output bytes.Buffer
	complaint = filter(strings.NewReader(input), &output, Step{Token: "TOKEN", Rejoins: rejoins}, func(word string, code int) { heard += fmt.Sprint(word, code) })
	return output.String(), heard, complaint
}

func TestFilter(t *testing.T) {
	long := strings.Repeat("x", 1<<20)
	for _, c := range []struct {
		input                   string
		rejoins                 bool
		shown, heard, complaint string
	}{
		{"TOKEN began 0\nloss 1\n 50%\r 60%TOKEN ended 7\nrest", false, "loss 1\n 50%\r 60%rest", "began0ended7", ""},
		{"0: TOKEN joined 0\n0: text\n", false, "0: text\n", "joined0", ""},
		{long + "\nTOKEN left 3\n", false, long + "\n", "left3", ""},
		{"srun: error: first\nsrun: error: second\n", true, "", "", "srun: error: first"},
		{"srun: waiting\nTOKEN began 0\ntext\n", true, "text\n", "began0", ""},
	} {
		if shown, heard, complaint := filtered(c.input, c.rejoins); shown != c.shown || heard != c.heard || complaint != c.complaint {
			t.Errorf("%.80q: showed %.80q, heard %q, and kept %q", c.input, shown, heard, complaint)
		}
	}
}

func FuzzFilter(f *testing.F) {
	f.Add("a\r\n\x00\xff 1: b")
	f.Fuzz(func(t *testing.T, input string) {
		if shown, heard, _ := filtered(input, false); !strings.Contains(input, "TOKEN") && (shown != input || heard != "") {
			t.Errorf("showed %q, and heard %q", shown, heard)
		}
	})
}

func TestAStepGetsItsShareOfTheJobsGPUs(t *testing.T) {
	for all, want := range map[string]string{"6": "--gpus-per-node=2", "a100:12": "--gpus-per-node=a100:4"} {
		t.Setenv("SLURM_GPUS", all)
		if got := options("node", 2, 3); !slices.Contains(got, want) {
			t.Errorf("%s: %q", all, got)
		}
	}
}
