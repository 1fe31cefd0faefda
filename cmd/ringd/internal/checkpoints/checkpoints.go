// Package checkpoints sets a torn checkpoint aside, so that a job resumes from the one before. It deletes nothing.
//
// It knows no format. It goes by when each entry of the folder was written, and by what the job's generations were doing then.
package checkpoints

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// asideFolder hides an entry's name from programs that list the folder.
	asideFolder = ".torn"
	// A save that is cut short has written after the job's last call. It may also have paused for a while, or the file server's
	// clock may be behind, which is believed only once the job has failed twice to resume.
	shortPause, longPause = 250 * time.Millisecond, 2 * time.Minute
)

// An Entry's times are readings of wire.WallClock: those of the oldest and the newest change to anything in it.
type Entry struct {
	Name        string
	First, Last time.Duration
	kind        fs.FileMode
}

// isPointer is true of what a framework writes once a checkpoint is whole, to name it.
func (e Entry) isPointer() bool {
	return e.kind == fs.ModeSymlink || (e.kind.IsRegular() && strings.HasPrefix(e.Name, "latest") && slices.Contains([]string{"", ".txt"}, filepath.Ext(e.Name)))
}

// isNoCheckpoint is true of what programs keep beside their checkpoints.
func isNoCheckpoint(name string) bool {
	stem, _, _ := strings.Cut(name, ".")
	return process.IsLog(name) || slices.Contains([]string{"", "config", "args", "hparams"}, stem) ||
		slices.Contains([]string{".yaml", ".yml", ".toml", ".py", ".md"}, filepath.Ext(name))
}

// List returns the entries in the order in which they were begun. A folder of logs is begun early, however late it changes.
func List(ctx context.Context, folder string) (entries []Entry, err error) {
	listed, err := os.ReadDir(folder)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, item := range listed {
		if isNoCheckpoint(item.Name()) {
			continue
		}
		entry, err := examine(ctx, folder, item)
		if err != nil {
			return nil, err
		}
		entries = append(entries, entry)
	}
	slices.SortFunc(entries, func(a, b Entry) int { return cmp.Or(cmp.Compare(a.First, b.First), cmp.Compare(a.Last, b.Last)) })
	return entries, err
}

func examine(ctx context.Context, folder string, listed fs.DirEntry) (Entry, error) {
	entry := Entry{Name: listed.Name(), kind: listed.Type()}
	err := filepath.WalkDir(filepath.Join(folder, entry.Name), func(_ string, item fs.DirEntry, err error) error {
		if err != nil {
			return ctx.Err() // a part that cannot be read only goes uncounted
		}
		if info, err := item.Info(); err == nil {
			changed := time.Duration(info.ModTime().UnixNano())
			if entry.First == 0 || changed < entry.First {
				entry.First = changed
			}
			entry.Last = max(entry.Last, changed)
		}
		return ctx.Err()
	})
	return entry, err
}

// Review sets the newest entry aside if it may be torn, or puts one back if that has not helped. It returns what it has done,
// as a sentence, or nothing.
func Review(ctx context.Context, folder string, review wire.Review) (string, error) {
	if done, err := PutBack(folder, review); done != "" || err != nil {
		return done, err
	}
	entries, err := List(ctx, folder)
	// A file with no number that the failed generation has written is one that the program writes whenever it starts.
	entries = slices.DeleteFunc(entries, func(e Entry) bool {
		return e.kind.IsRegular() && !strings.ContainsAny(e.Name, "0123456789") && writerOf(e, review.Runs) == len(review.Runs)-1
	})
	if len(entries) == 0 || !mayBeTorn(entries[len(entries)-1], review) {
		return "", err
	}
	newest := entries[len(entries)-1]
	path := filepath.Join(folder, newest.Name)
	aside := filepath.Join(folder, asideFolder, newest.Name+suffix(review.Runs[len(review.Runs)-1]))
	if err := cmp.Or(os.MkdirAll(filepath.Dir(aside), 0o777), ctx.Err()); err != nil {
		return "", err
	}
	return fmt.Sprintf("the job has failed to resume, and %s was still being written as it was last ended, so that is now %s", path, aside), os.Rename(path, aside)
}

// suffix names the generation that has failed to resume from an entry. It also hides the entry's own extension.
func suffix(failed wire.Run) string {
	return time.Unix(0, int64(failed.Began)).UTC().Format(".20060102T150405.000Z")
}

// writerOf returns -1 for an entry that is older than the generations that are remembered.
func writerOf(entry Entry, runs []wire.Run) int {
	if next := slices.IndexFunc(runs, func(run wire.Run) bool { return run.Began > entry.Last }); next >= 0 {
		return next - 1
	}
	return len(runs) - 1
}

func mayBeTorn(entry Entry, review wire.Review) bool {
	writer, pause := writerOf(entry, review.Runs), shortPause
	if entry.isPointer() || writer < 0 || writer == len(review.Runs)-1 {
		return false
	}
	// If the writer has failed in the same way, that may be a bug which has nothing to do with resuming.
	if review.Repeats > 1 && writer < len(review.Runs)-review.Repeats {
		pause = longPause
	}
	hasResumed := slices.ContainsFunc(review.Runs[writer+1:], func(run wire.Run) bool { return run.Trained })
	return !hasResumed && entry.Last >= review.Runs[writer].LastWork-pause
}

// PutBack undoes the last Review if the job has failed in the same way without that entry, and returns a sentence if so.
func PutBack(folder string, review wire.Review) (string, error) {
	if review.Repeats < 2 || len(review.Runs) < 2 {
		return "", nil
	}
	listed, _ := os.ReadDir(filepath.Join(folder, asideFolder)) // usually there is none
	for _, item := range listed {
		name, isOurs := strings.CutSuffix(item.Name(), suffix(review.Runs[len(review.Runs)-2]))
		path := filepath.Join(folder, name)
		if _, err := os.Lstat(path); isOurs && errors.Is(err, fs.ErrNotExist) {
			return path + " is back, since the job fails without it too", os.Rename(filepath.Join(folder, asideFolder, item.Name()), path)
		}
	}
	return "", nil
}
