package process

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyALimitIsAShortage(t *testing.T) {
	for err, want := range map[error]string{unix.EMFILE: "descriptors (ulimit -n is ", unix.ENFILE: "fs.file-max", unix.ENOMEM: "has run out of", unix.EPIPE: "<nil>"} {
		if got := fmt.Sprint(ShortageOf(fmt.Errorf("open: %w", err))); !strings.Contains(got, want) {
			t.Errorf("%v: %q, want %q", err, got, want)
		}
	}
}

func TestAKillIsPutDownToTheTightestCgroup(t *testing.T) {
	for _, version := range []struct{ line, folder, events, limit, none string }{
		{"0::/job/task", "job", "memory.events", "memory.max", "max"},
		{"4:memory:/job/task", "memory/job", "memory.oom_control", "memory.limit_in_bytes", "9223372036854771712"},
	} {
		mount := t.TempDir()
		write := func(name, text string) {
			path := filepath.Join(mount, version.folder, name)
			if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil || os.WriteFile(path, []byte(text+"\n"), 0o600) != nil {
				t.Fatal(path, err)
			}
		}
		write("membership", "1:cpu:/\n"+version.line)
		write(version.limit, "1073741824")
		write(version.events, "oom_kill_disable 0\noom_kill 2")
		write("task/"+version.limit, version.none)
		write("task/"+version.events, "oom_kill 0")
		kills := countKills(mount, filepath.Join(mount, version.folder, "membership"))
		write(version.events, "oom_kill 3")
		if kills.Since() != "" {
			t.Errorf("a kill in another task counts: %q", kills.Since())
		}
		write("task/"+version.events, "oom_kill 1")
		if !strings.Contains(kills.Since(), "may use 1024 MiB") {
			t.Errorf("%s: %q", version.line, kills.Since())
		}
	}
}

func TestRoomIsTheLeastThatAnyCgroupHasLeftBesideItsFiles(t *testing.T) {
	for _, files := range []map[string]string{
		{"memory.max": "1000\n", "memory.stat": "anon 300\nfile 600\nshmem 100\nanon_thp 7\n"},
		{"memory.limit_in_bytes": "1000\n", "memory.stat": "rss 1\nshmem 1\ntotal_cache 600\ntotal_rss 300\ntotal_shmem 100\n"},
	} {
		job := t.TempDir()
		for name, text := range files {
			if err := os.WriteFile(job+"/"+name, []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		if folders := []string{t.TempDir(), job}; room(folders, 5000) != 600 || room(folders, 50) != 50 {
			t.Errorf("%v leaves %d", files, room(folders, 5000))
		}
	}
}
