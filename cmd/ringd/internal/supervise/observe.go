package supervise

import (
	"context"
	"os"
	"time"

	"github.com/ringd/ringd/cmd/ringd/internal/checkpoints"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// A running rank is looked at so seldom that this takes a 200th of a processor, within these bounds.
	lookShare, leastLookPause, mostLookPause = 200, time.Second, 5 * time.Second
	// reviewWithin bounds the work on the folder of checkpoints that a restart waits for.
	reviewWithin = time.Minute
	// answerWithin is how long after a warning signal an exit is taken for the answer to it.
	answerWithin = 2 * time.Minute
	// loadedAfter is when a program has loaded its files, unless it says so earlier.
	loadedAfter = time.Minute
)

// observation is what the supervisor has found out about a rank, under --spares.
type observation struct {
	// startedAt is a reading of wire.WallClock.
	startedAt time.Duration
	saves     process.Saves
	kills     process.Kills
	// sinceLook counts ticks, and lookPause is how many make the next look due.
	sinceLook, lookPause time.Duration
	// exception is the one that best explains its end, and raiser the process that has had it.
	exception *wire.Exception
	raiser    int
	// refusal is as in its wire.Exit.
	refusal string
	// modules lists the files that its Python has imported, and hasListed says that the daemon has been sent them.
	modules   []string
	hasListed bool
}

// family lists a rank's processes cheaply, and so may miss one.
func (s *supervisor) family(r *rank) []int {
	var roots []int
	for _, pid := range process.Children(os.Getpid()) {
		if _, isRank := s.children.ranks[pid]; !isRank {
			if child := statOf(pid); s.belongsTo(r, child) && !s.children.isExempt(child) {
				roots = append(roots, pid)
			}
		}
	}
	if !r.hasExited() {
		roots = append(roots, r.pid)
	}
	return process.Family(roots...)
}

func (s *supervisor) look(r *rank) {
	if r.paused || r.killed {
		return
	}
	began := process.SinceBoot()
	r.saves.Look(s.family(r), began, !r.endingAt.IsZero())
	if r.endingAt.IsZero() {
		r.noteStoppage(r.sinceLook)
	}
	r.sinceLook, r.lookPause = 0, min(max(lookShare*(process.SinceBoot()-began), leastLookPause), mostLookPause)
	if r.isStopped {
		r.lookPause = tickTogether
	}
}

// observe comes on each tick. It also shows the daemon that a rank which is ending is being seen to.
func (s *supervisor) observe(t *task) {
	r := t.rank
	if r == nil {
		return
	}
	r.sinceLook += tickTogether
	if r.paused {
		r.pausedFor, r.stoppage = r.pausedFor+tickTogether, stoppage{}
	}
	isEnding := !r.endingAt.IsZero()
	if isEnding || r.sinceLook >= r.lookPause {
		s.look(r)
	}
	if isStopped := r.stoppedFor >= t.settings.DeadAfter; isEnding || isStopped {
		t.state.Stopped, t.state.Saving = isStopped, r.saving() != ""
		t.daemon.Tell(t.state)
	}
	if r.number == 0 && !r.hasListed && (t.state.Stepped || wire.WallClock()-r.startedAt > loadedAfter) {
		r.hasListed = true
		t.daemon.Loaded(loadedFiles(s.family(r), r.modules))
	}
}

// exitOf describes the end of a rank's main process.
func (s *supervisor) exitOf(r *rank) wire.Exit {
	exit := wire.Exit{Pid: r.pid, Status: uint32(r.status), Ordered: r.isCutShort, Remains: true, Saved: r.saves.Bulk}
	if r.status == 0 && !r.isCutShort {
		return exit
	}
	exit.Warned = !s.warnedAt.IsZero() && time.Since(s.warnedAt) < answerWithin
	exit.OutOfMemory, exit.Refusal = r.kills.Since(), r.refusal
	// A child's exception may be one that the rank has put up with.
	if r.exception != nil && (r.raiser == r.pid || (wire.WallClock()-r.exception.At < relatedWithin && (r.code() == 1 || r.code() > 128))) {
		exit.Exception = r.exception
	}
	if s.Checkpoints != "" && r.number == 0 {
		entries, _ := within(r.task.settings.DeadAfter/2, func(ctx context.Context) ([]checkpoints.Entry, error) {
			return checkpoints.List(ctx, s.Checkpoints)
		}) // without them, the size of what was written decides
		exit.Saved = exit.Saved || (len(entries) > 0 && entries[len(entries)-1].Last > r.startedAt)
	}
	return exit
}

// tidy reports what some work on the checkpoints has done.
func (s *supervisor) tidy(work func(context.Context) (string, error)) {
	if done, err := within(reviewWithin, work); err != nil {
		s.Report("ringd run: cannot check %s for a torn checkpoint: %v", s.Checkpoints, err)
	} else if done != "" {
		s.Report("ringd run: %s", done)
	}
}

// review runs in a goroutine of its own.
func (s *supervisor) review(t *task, asked wire.Review) {
	s.tidy(func(ctx context.Context) (string, error) { return checkpoints.Review(ctx, s.Checkpoints, asked) })
	s.chores <- func() {
		t.state.Reviewed = asked.Restarts
		t.daemon.Tell(t.state)
	}
}

// within leaves work behind that a file server holds up.
func within[T any](limit time.Duration, work func(context.Context) (T, error)) (none T, _ error) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	var result T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = work(ctx)
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}
