package supervise

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/ringd/ringd/cmd/ringd/internal/checkpoints"
	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// Deadlines are checked on each tick. Silences are counted in ticks, so that a suspension of the whole job is none.
const (
	tickTogether = 100 * time.Millisecond
	tickAlone    = time.Second
)

type supervisor struct {
	Options
	// oneMachine says that all nodes of the job are on this machine, and share its GPUs.
	oneMachine bool
	// ctx ends once a signal has asked the job to end. Its cause is that signal's process.ExitCode.
	ctx     context.Context
	signals chan os.Signal
	orders  chan order
	// chores has what other goroutines want done to the supervisor's state.
	chores chan func()
	// notes is the variable that tells a rank where to send them.
	notes string
	// pmixTrap is nil unless the launcher speaks PMIx.
	pmixTrap *net.TCPListener
	// warnedAt is when the launcher last sent a warning signal.
	warnedAt time.Time

	children *children
	tasks    []*task
	// unfinished counts the tasks that may still run a rank, and running those that have one.
	unfinished, running int
	// generation is the only one that may have processes here, under --spares.
	generation int
	// marks has a variable of each of its ranks. needsMarks says that an orphan without one may come from no rank.
	marks      []string
	needsMarks bool
	// failures has the exit codes of the tasks that have failed, earliest first.
	failures []process.ExitCode
	closing  sync.WaitGroup
}

// A task is a place for one rank at a time, through all restarts.
type task struct {
	job      job.Job
	settings settings.Settings
	// environ is a rank's environment, unless the daemon chooses the rank.
	environ []string
	daemon  *attach.Held
	// next is the rank that has been ordered and not started yet, and rank is the present one. Either may be nil.
	next     *wire.Place
	rank     *rank
	finished bool
	enrolment
}

// An order without content says that the task's daemon has died.
type order struct {
	task *task
	*wire.Order
}

func newSupervisor(o Options) *supervisor {
	s := &supervisor{Options: o, signals: make(chan os.Signal, 16), chores: make(chan func())}
	s.ctx = catchEndingSignals(s.signals)
	return s
}

// addTask takes a rank of the launch. gpuTurn is its place among the ranks that share this machine's GPUs.
func (s *supervisor) addTask(j job.Job, set settings.Settings, gpuTurn int, masterAddr, masterPort string) error {
	child, err := s.childEnviron(j, set, gpuTurn, masterAddr, masterPort)
	if err != nil {
		return err
	}
	s.tasks = append(s.tasks, &task{job: j, settings: set, environ: child.sealed(), enrolment: enrolment{stopPreload: func() {}}})
	return nil
}

// run returns once all tasks have finished, or with an error if none could begin.
func (s *supervisor) run() error {
	// The kernel kills the ranks when the thread that started them ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if shortage := process.ReserveThreads(2); shortage != nil {
		return fmt.Errorf("%s %w", s.tasks[0].settings.Host(), shortage)
	}
	if err := s.holdDaemons(); err != nil {
		return s.explain(err)
	}
	s.children, s.orders, s.unfinished = adoptOrphans(), make(chan order, len(s.tasks)), len(s.tasks)
	ticker := time.NewTicker(tickAlone)
	defer ticker.Stop()
	s.catchOtherSignals()
	for _, t := range s.tasks {
		if s.Together {
			s.enrol(t)
		} else {
			t.next = new(wire.Place)
		}
	}
	if s.Together {
		ticker.Reset(tickTogether)
		s.needsMarks, s.notes = s.children.hasStrangers(), s.listenForNotes()
	}
	for s.advance(); s.unfinished > 0; s.advance() {
		s.awaitEvent(ticker.C)
	}
	s.closing.Wait()
	return nil
}

// holdDaemons comes before any rank starts, so that no daemon exits with its node's first rank.
func (s *supervisor) holdDaemons() error {
	hold := attach.Hold
	if s.Together {
		hold = attach.HoldOwn
	}
	problems := make([]error, len(s.tasks))
	var done sync.WaitGroup
	for i, t := range s.tasks {
		done.Go(func() { t.daemon, problems[i] = hold(s.ctx, t.job, t.settings) })
	}
	done.Wait()
	first := slices.IndexFunc(problems, func(err error) bool { return err != nil })
	if first < 0 {
		return nil
	}
	for _, t := range s.tasks {
		if t.daemon != nil {
			t.daemon.Close()
		}
	}
	return fmt.Errorf("rank %d: %w", s.tasks[first].job.Rank, problems[first])
}

// awaitEvent notes what has happened, and leaves what follows from it to advance.
func (s *supervisor) awaitEvent(tick <-chan time.Time) {
	if !s.Together && s.unfinished == len(s.tasks) {
		tick = nil // nothing has a deadline, so the ranks have the processors to themselves
	}
	select {
	case <-s.children.exited:
		s.reap()
	case signal := <-s.signals:
		s.forward(signal)
	case chore := <-s.chores:
		chore()
	case first := <-s.orders:
		s.reap() // an order to stop must not hide that a rank has failed by itself
		s.obey(first)
		for range len(s.orders) {
			s.obey(<-s.orders)
		}
	case <-tick:
		s.reap()
		for _, t := range s.tasks {
			if s.Together {
				s.watchDaemon(t)
				s.observe(t)
			} else {
				s.watchStopped(t)
			}
		}
	}
}

func (s *supervisor) reap() {
	for _, r := range s.children.reap() {
		if !s.Together {
			s.restartAlone(r)
		}
	}
}

func (s *supervisor) obey(o order) {
	t := o.task
	t.silence = 0
	switch {
	case t.finished:
		return
	case o.Order == nil:
		t.loseDaemon()
		return
	case o.End != nil:
		if o.Review != nil {
			s.tidy(func(context.Context) (string, error) { return checkpoints.PutBack(s.Checkpoints, *o.Review) })
		}
		if o.End.Cause != "" {
			s.Report("ringd run: %s", o.End.Cause)
		}
		s.Step.Ended(*o.End)
		s.finish(t, process.ExitCode(o.End.Code))
		return
	}
	if o.SavedState != nil {
		if o.Votes {
			s.Step.Joined()
		}
		t.savedState, t.idleCode = o.SavedState, nil
		if o.IsSpare {
			t.idleCode = new(process.ExitCode)
		}
	}
	if o.Review != nil {
		go s.review(t, *o.Review)
	}
	if o.Preload != nil {
		var ctx context.Context
		ctx, t.stopPreload = context.WithCancel(context.Background())
		go preload(ctx, o.Preload)
	}
	if o.Start != nil && t.rank == nil {
		t.next, t.lease = o.Start, 0
	}
	t.lease = max(t.lease, o.Lease)
	if o.Stop {
		s.stop(t)
	}
}

// advance takes each task as far as it can go without waiting.
func (s *supervisor) advance() {
	if s.Together {
		for _, t := range s.tasks {
			s.advanceTogether(t)
		}
	}
	for _, t := range s.tasks {
		if t.next != nil && (!s.Together || s.enterGeneration(t.next.Restarts)) {
			if err := s.start(t); err != nil {
				s.finish(t, err)
			}
		}
	}
}

// finish ends a task for good. An error other than an exit code is reported.
func (s *supervisor) finish(t *task, err error) {
	code, reported := errors.AsType[process.ExitCode](err)
	if !reported {
		code = 1
		s.Report("ringd run: rank %d: %v", t.job.Rank, err)
	}
	if code != 0 {
		s.failures = append(s.failures, code)
	}
	if t.rank != nil {
		s.signalAll(t.rank, syscall.SIGKILL)
		s.dropRank(t)
	}
	t.next, t.finished = nil, true
	s.unfinished--
	s.closing.Go(t.daemon.Close)
}
