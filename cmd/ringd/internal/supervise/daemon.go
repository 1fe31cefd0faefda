package supervise

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// maxReplacements bounds the daemons that one task starts in the place of dead ones.
const maxReplacements = 100

// An enrolment is what a task knows of the daemon that gives it orders, under --spares.
type enrolment struct {
	// lease is the reading of process.SinceBoot until which the task's rank may run.
	lease time.Duration
	// savedState is what a new daemon needs to take the place of this one.
	savedState []byte
	// silence is the time since the last order.
	silence time.Duration
	// state is what the daemon is told of the task.
	state wire.TaskState
	// idleCode is what the task exits with if a signal finds it without a rank: a spare must not spoil the ranks' code.
	idleCode *process.ExitCode
	// stopPreload is never nil.
	stopPreload  context.CancelFunc
	daemonDied   bool
	replacements int
}

// enrol offers a task to its daemon, and passes the daemon's orders on.
func (s *supervisor) enrol(t *task) {
	s.children.exempt(t.daemon.Pid())
	t.daemon.Enrol(wire.Enrol{Spares: s.Spares, MaxRestarts: s.MaxRestarts, Checkpoints: s.Checkpoints != "", SavedState: t.savedState,
		Rejoins: s.Step != nil && s.Step.Rejoins})
	orders := t.daemon.Orders()
	go func() {
		for o := range orders {
			s.orders <- order{t, o}
		}
		s.orders <- order{t, nil}
	}()
}

// watchDaemon kills a frozen daemon, so that it can be replaced.
func (s *supervisor) watchDaemon(t *task) {
	t.silence += tickTogether
	if t.finished || t.daemonDied || t.silence < t.settings.DeadAfter+wire.TermWithin {
		return
	}
	t.silence = 0
	if err := t.daemon.Kill(); err != nil {
		s.finish(t, s.explain(fmt.Errorf("this node's daemon is frozen: %w", err)))
	}
}

// loseDaemon gives the rank no time, because the other nodes take the daemon's death to mean that its ranks have ended.
func (t *task) loseDaemon() {
	t.next, t.daemonDied = nil, true
	t.abandon()
}

// replaceDaemon blocks the supervisor, which therefore cannot take the new daemon for an orphan, or reap it while os/exec
// still needs its status.
func (s *supervisor) replaceDaemon(t *task) error {
	if t.savedState == nil || t.replacements == maxReplacements {
		return errors.New("this node's daemon has died")
	}
	t.replacements++
	if secret := t.daemon.Secret(); secret != nil {
		t.job.Secret = secret
	}
	t.job.SharesSecret = false
	next, err := attach.HoldOwn(s.ctx, t.job, t.settings)
	if err != nil {
		return err
	}
	t.daemon.Close()
	t.daemon, t.daemonDied, t.silence = next, false, 0
	s.enrol(t)
	return nil
}
