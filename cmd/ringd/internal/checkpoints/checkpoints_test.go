package checkpoints

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

func at(seconds int) time.Duration { return 50*365*24*time.Hour + time.Duration(seconds)*time.Second }

func run(began, lastWork int, trained bool) wire.Run {
	return wire.Run{Began: at(began), LastWork: at(lastWork), Trained: trained}
}

// folderWith makes files that were written at the given seconds, each with its folder.
func folderWith(t *testing.T, files map[string]int) string {
	folder := t.TempDir()
	for name, seconds := range files {
		path, when := filepath.Join(folder, name), time.Unix(0, int64(at(seconds)))
		if os.MkdirAll(filepath.Dir(path), 0o700) != nil || os.WriteFile(path, nil, 0o600) != nil || os.Chtimes(path, when, when) != nil ||
			os.Chtimes(filepath.Dir(path), when, when) != nil {
			t.Fatal("cannot make", path)
		}
	}
	return folder
}

func TestWhichEntryIsSetAside(t *testing.T) {
	struck, failed := run(0, 1000, true), run(1010, 1010, false)
	for name, c := range map[string]struct {
		files   map[string]int
		runs    []wire.Run
		repeats int
		want    string
	}{
		"a folder":                      {map[string]int{"checkpoint-9/model": 500, "checkpoint-10/model": 1001}, []wire.Run{struck, failed}, 1, "checkpoint-10"},
		"a file":                        {map[string]int{"a.ckpt": 500, "last.ckpt": 1000}, []wire.Run{struck, failed}, 1, "last.ckpt"},
		"beside logs":                   {map[string]int{"2/model": 1001, "runs/old": 5, "runs/new": 1015, "train.log": 1015, ".nfs01": 1016}, []wire.Run{struck, failed}, 1, "2"},
		"beside what each start writes": {map[string]int{"2/model": 1001, "config.json": 1002, "vocabulary.bin": 1011}, []wire.Run{struck, failed}, 1, "2"},
		"one that a pointer names":      {map[string]int{"2/model": 1001, "latest": 1002}, []wire.Run{struck, failed}, 1, ""},
		"one whose writer failed alike": {map[string]int{"2/model": 990}, []wire.Run{struck, failed}, 2, ""},
		"after a kill during the start": {map[string]int{"2/model": 1001}, []wire.Run{struck, run(1005, 1005, false), failed}, 1, "2"},
		"one that training followed":    {map[string]int{"2/model": 999}, []wire.Run{struck, failed}, 1, ""},
		"one saved in the background":   {map[string]int{"2/model": 990}, []wire.Run{struck, failed, run(1020, 1020, false)}, 2, "2"},
		"one that is long finished":     {map[string]int{"2/model": 500}, []wire.Run{struck, failed, run(1020, 1020, false)}, 2, ""},
		"one that was resumed from":     {map[string]int{"2/model": 1001}, []wire.Run{struck, run(1002, 1002, true), failed}, 1, ""},
		"one of an earlier job":         {map[string]int{"2/model": -1}, []wire.Run{run(0, 0, false), failed}, 1, ""},
		"one of the failed generation":  {map[string]int{"2/model": 1001, "3/model": 1011}, []wire.Run{struck, failed}, 1, ""},
		"none":                          {nil, []wire.Run{struck, failed}, 1, ""},
	} {
		folder := folderWith(t, c.files)
		_, err := Review(t.Context(), folder, wire.Review{Runs: c.runs, Repeats: c.repeats})
		aside, _ := filepath.Glob(folder + "/.torn/*")
		got := strings.TrimSuffix(strings.TrimPrefix(strings.Join(aside, " "), folder+"/.torn/"), suffix(c.runs[len(c.runs)-1]))
		if err != nil || got != c.want {
			t.Errorf("%s: set %q aside, want %q: %v", name, got, c.want, err)
		}
	}
}

func TestAMissingFolderHasNoCheckpoint(t *testing.T) {
	if done, err := Review(t.Context(), filepath.Join(t.TempDir(), "out"), wire.Review{Runs: []wire.Run{run(0, 0, false)}, Repeats: 2}); done != "" || err != nil {
		t.Error(done, err)
	}
}
