package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/ringd/ringd/cmd/ringd/internal/bench"
	"github.com/ringd/ringd/internal/testbed"
)

func benchOnThreeRanks(t *testing.T, flags string) testbed.Result {
	t.Helper()
	return ringd(t, "", append([]string{"run", "--layout", "2,1", "--", testbed.Ringd(t), "bench"}, strings.Fields(flags)...)...).MustRun(t)
}

func TestBenchMeasuresEveryKindOfCall(t *testing.T) {
	kinds := []string{"--shared", "--async 50", "--idle 1ms", "--min-ranks 2", "--dtype bfloat16 --op avg --once", "--dtype int8 --op xor --once"}
	for _, name := range bench.Collectives() {
		kinds = append(kinds, "--once --collective "+name)
	}
	for _, flags := range kinds {
		t.Run(flags, func(t *testing.T) {
			result, sizes := benchOnThreeRanks(t, "--json --sizes 0,12,3M "+flags), []int{0, 12, 3 << 20}
			if strings.HasSuffix(flags, "barrier") {
				sizes = []int{0}
			}
			lines := strings.Fields(result.Stdout)
			if len(lines) != len(sizes) {
				t.Fatal(result)
			}
			for i, line := range lines {
				var row struct {
					Bytes        int
					Microseconds float64 `json:"time_us"`
					Wrong        *int
				}
				if err := json.Unmarshal([]byte(line), &row); err != nil || row.Bytes != sizes[i] || row.Microseconds <= 0 || row.Wrong == nil || *row.Wrong != 0 {
					t.Errorf("line %d: %v: %v", i+1, err, result)
				}
			}
		})
	}
}

func TestBenchPrintsATable(t *testing.T) {
	result := benchOnThreeRanks(t, "--once --sizes 8,4K")
	lines := strings.Split(result.Stdout, "\n")
	if len(lines) != 5 || lines[0] != "# all-reduce of float32 sum on 3 ranks" || len(lines[1]) != len(lines[3]) ||
		strings.Join(strings.Fields(lines[3])[:2], " ") != "4096 1024" {
		t.Error(result)
	}
}

func TestBenchRefusesBadFlagsBeforeItConnects(t *testing.T) {
	for flags, want := range map[string]string{
		"--sizes 4X": `bad size "4X"`, "--sizes=": "empty", "--sizes -1": "bad size", "--collective sum": "all-gather",
		"--dtype half": "float16", "--op xor": "integer type", "--async -1": "--async", "--async 2 --collective gather": "all-reduce only",
		"--idle -1s": "negative",
	} {
		result := ringd(t, "RANK=0 WORLD_SIZE=2", append([]string{"bench"}, strings.Fields(flags)...)...).Run(t)
		if result.Code != 2 || !strings.Contains(result.Stderr, want) {
			t.Errorf("%s: want %q: %v", flags, want, result)
		}
	}
}
