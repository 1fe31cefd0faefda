package process

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

const lookEvery = 100 * time.Millisecond

func TestHowLongAProcessCountsAsSaving(t *testing.T) {
	const endsAt, never = 10 * time.Minute, time.Hour
	page := uint64(os.Getpagesize())
	within := func(now, from, to time.Duration) bool { return now >= from && now < to }
	grow := func(s *sample, path string, isLog bool, bytes uint64) {
		from := s.files[path].position
		s.files[path] = openFile{from + bytes, isLog, true}
		s.dirtied += ((from+bytes)/page - from/page) * page
	}
	for name, c := range map[string]struct {
		// act is given the time since the process was to end.
		act    func(s *sample, now time.Duration)
		heldUp time.Duration
		isBulk bool
	}{
		"it waits":    {func(*sample, time.Duration) {}, 0, false},
		"it computes": {func(s *sample, _ time.Duration) { s.runs = true }, 0, false},
		"it logs":     {func(s *sample, _ time.Duration) { grow(s, "train.log", true, 500) }, 0, false},
		"it logs to a file that it has long had open": {func(s *sample, _ time.Duration) { grow(s, "metrics", false, 500) }, 0, false},
		"it has trained over sockets": {func(s *sample, now time.Duration) {
			if now <= 0 {
				s.passed += 1 << 20
			}
		}, 0, false},
		"it uploads": {func(s *sample, now time.Duration) {
			if within(now, -time.Second, time.Minute) {
				s.passed, s.dirtied = s.passed+1<<20, page
			}
		}, time.Minute + idlePause, false},
		"it has just closed a small file": {func(s *sample, now time.Duration) {
			if now == -time.Second {
				s.dirtied += page
			}
		}, idlePause - time.Second, false},
		"it computes after a file": {func(s *sample, now time.Duration) {
			s.runs = true
			if now == -10*time.Second {
				s.dirtied += page
			}
		}, busyPause - 10*time.Second, false},
		"it rewrites a heartbeat": {func(s *sample, now time.Duration) {
			if now%time.Second == 0 {
				s.dirtied += page
			}
		}, trickleFor, false},
		"it stalls with its file open": {func(s *sample, now time.Duration) {
			if now == -time.Second {
				grow(s, "model.pt", false, 100)
			}
		}, busyPause - time.Second, false},
		"it stalls with a large file open": {func(s *sample, now time.Duration) {
			if now == -time.Second {
				grow(s, "model.pt", false, 1<<20)
			}
		}, openPause - time.Second, true},
		"it logs to a new file with no telling name": {func(s *sample, now time.Duration) {
			if now > -time.Minute {
				grow(s, "losses", false, 50)
			}
		}, trickleFor, false},
		"it writes a large file, and flushes it for long": {func(s *sample, now time.Duration) {
			if within(now, -5*time.Minute, 5*time.Minute) {
				grow(s, "model.pt", false, 1<<20)
			} else {
				delete(s.files, "model.pt")
			}
			s.awaitsDisk = within(now, 5*time.Minute, 9*time.Minute)
		}, 9*time.Minute + idlePause, true},
	} {
		var saves Saves
		saves.take(nil, lookEvery, false)
		seen, now := sample{files: map[string]openFile{}}, 2*lookEvery
		for ; now < never; now += lookEvery {
			seen.files = maps.Clone(seen.files)
			c.act(&seen, now-endsAt)
			saves.take(map[int]sample{1: seen}, now, now >= endsAt)
			if now >= endsAt && saves.Saving() == "" {
				break
			}
		}
		if (now-endsAt-c.heldUp).Abs() > lookEvery || saves.Bulk != c.isBulk {
			t.Errorf("%s: held up for %v, want %v; bulk is %v", name, now-endsAt, c.heldUp, saves.Bulk)
		}
	}
}

func TestAnOpenFileIsNamed(t *testing.T) {
	var saves Saves
	saves.Look(Family(os.Getpid()), time.Second, true)
	path := filepath.Join(t.TempDir(), "model.pt")
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		t.Fatal(err)
	}
	saves.Look(Family(os.Getpid()), 2*time.Second, true)
	if !strings.HasSuffix(saves.Saving(), "is writing "+path) {
		t.Errorf("it says %q", saves.Saving())
	}
	if err := file.Close(); err != nil {
		t.Fatal(err)
	}
}
