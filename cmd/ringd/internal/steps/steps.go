// Package steps is ringd run --spares in a batch script: it starts a Slurm step on each node of the allocation.
//
// One step for all nodes would be killed when any of them reboots, and would hold the allocation until a lost one is given up.
// With a step each, a node that comes back gets a new one, and the job ends as soon as its ranks have.
package steps

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
)

const (
	tickEvery = time.Second
	// The pause between tries on a lost node doubles, within these bounds.
	leastPause, mostPause = time.Second, time.Minute
	// Once the job has ended, a node gets endWithin to say that it knows, and flushWithin for the rest of its output.
	endWithin, flushWithin = 3 * time.Second, time.Minute
	// killWithin is how long an srun gets to end its step.
	killWithin = 2 * time.Second
)

type node struct {
	host string
	step Step
	// srun is nil between two steps.
	srun *srun
	// These say how far the tasks of its present step have come.
	hasBegun, hasJoined, knowsEnd bool
	// hasLeft says that a signal has ended them.
	hasLeft, hasComplained bool
	pause                  time.Duration
	retryAt                time.Time
}

// isMember reports whether the job may be going on here.
func (n *node) isMember() bool {
	return n.srun != nil && (!n.step.Rejoins || n.hasJoined)
}

type launch struct {
	nodes   []*node
	command []string
	report  func(format string, args ...any)
	news    chan news
	// endedAt is set once the job's code is known. Until then, that is the highest of the tasks that have given up or left.
	endedAt       time.Time
	code          int
	isInterrupted bool
}

// IsWanted reports whether this process has an allocation of several tasks to itself.
func IsWanted() bool {
	id, err := env.Detect(job.LookupEnv)
	tasks, _ := env.AllocatedTasks(os.LookupEnv, len(id.AllocationHosts)) // Run reports it
	return err == nil && id.Launcher == "none" && (len(id.AllocationHosts) > 1 || (len(tasks) == 1 && tasks[0] > 1))
}

// Run repeats this program with the given arguments in every task. The job's failure is a process.ExitCode.
func Run(arguments []string, report func(format string, args ...any)) error {
	id, detectErr := env.Detect(job.LookupEnv)
	tasks, tasksErr := env.AllocatedTasks(os.LookupEnv, len(id.AllocationHosts))
	self, selfErr := os.Executable()
	if err := cmp.Or(detectErr, tasksErr, selfErr); err != nil {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	l := &launch{command: append([]string{self}, arguments...), report: report, news: make(chan news)}
	signals := make(chan os.Signal, 16)
	process.Catch(signals, slices.Concat(process.EndingSignals, process.WarningSignals)...)
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // a closed standard error must not end the job
	token := "ringd-" + rand.Text()
	for i, first := range job.InAllocation(id, tasks) {
		n := &node{host: id.AllocationHosts[i], step: Step{Job: first, Token: token}}
		l.nodes = append(l.nodes, n)
	}
	for _, n := range l.nodes {
		if err := l.start(n); err != nil {
			return fmt.Errorf("cannot start a step on %s: %w", n.host, err)
		}
	}
	ticker := time.NewTicker(tickEvery)
	defer ticker.Stop()
	for slices.ContainsFunc(l.nodes, func(n *node) bool { return n.srun != nil }) {
		select {
		case heard := <-l.news:
			l.hear(heard)
		case caught := <-signals:
			l.forward(caught.(syscall.Signal))
		case <-ticker.C:
			l.tick()
		}
	}
	return process.ExitCode(l.code)
}

func (l *launch) start(n *node) (err error) {
	n.hasBegun, n.hasJoined, n.knowsEnd, n.hasLeft = false, false, false, false
	n.srun, err = startSrun(n, append(options(n.host, n.step.Job.LocalSize, len(l.nodes)), l.command...), l.news)
	return err
}

func (l *launch) hear(heard news) {
	n := heard.node
	switch heard.word {
	case "":
		l.stepEnded(n, heard)
	case began:
		n.hasBegun = true
	case joined:
		if n.step.Rejoins && !n.hasJoined {
			l.report("ringd run: %s is back, as a spare", n.host)
		}
		n.hasJoined, n.hasComplained, n.pause = true, false, 0
		if l.endedAt.IsZero() {
			l.code = 0 // the job has gone on without those that have left
		}
	case ended:
		n.knowsEnd = true
		l.end(heard.code)
	case gaveUp, left:
		n.hasLeft = n.hasLeft || heard.word == left
		if l.endedAt.IsZero() && n.isMember() {
			l.code = max(l.code, heard.code)
		}
	}
}

func (l *launch) end(code int) {
	if l.endedAt.IsZero() {
		l.endedAt, l.code = time.Now(), code
	}
}

func (l *launch) stepEnded(n *node, heard news) {
	hasNeverJoined := !n.step.Rejoins && !n.hasJoined
	n.srun, n.step.Rejoins = nil, true
	n.pause = min(max(2*n.pause, leastPause), mostPause)
	n.retryAt = time.Now().Add(n.pause)
	switch {
	case !l.endedAt.IsZero():
	case hasNeverJoined && !l.isInterrupted:
		l.report("ringd run: the job starts only with all its nodes, and the step on %s has failed", n.host)
		l.end(max(heard.code, 1))
	case !slices.ContainsFunc(l.nodes, (*node).isMember):
		if !n.hasLeft {
			l.code = max(l.code, heard.code, 1)
		}
		l.end(l.code)
	case heard.complaint != "" && !n.hasComplained:
		n.hasComplained = true
		l.report("ringd run: %s cannot be used again yet, and will be tried once a minute: %s", n.host, heard.complaint)
	}
}

func (l *launch) forward(caught syscall.Signal) {
	isEnding := slices.Contains(process.EndingSignals, os.Signal(caught))
	l.isInterrupted = l.isInterrupted || isEnding
	for _, n := range l.nodes {
		switch {
		case n.srun == nil:
		case n.hasBegun:
			n.srun.send(strconv.Itoa(int(caught)))
		case isEnding:
			n.srun.signal(syscall.SIGTERM)
		}
	}
}

func (l *launch) tick() {
	for _, n := range l.nodes {
		switch {
		case n.srun != nil && !l.endedAt.IsZero():
			l.clear(n)
		case n.srun != nil:
			// Only when it has something to send does srun notice that a node has rebooted.
			n.srun.send("")
		case l.endedAt.IsZero() && !l.isInterrupted && time.Now().After(n.retryAt):
			if err := l.start(n); err != nil {
				l.stepEnded(n, news{complaint: err.Error()})
			}
		}
	}
}

// clear ends a step that has outlived the job.
func (l *launch) clear(n *node) {
	limit := endWithin
	if n.knowsEnd {
		limit = flushWithin
	} else if !n.isMember() {
		limit = 0
	}
	switch waited := time.Since(l.endedAt); {
	case waited > limit+killWithin:
		n.srun.signal(syscall.SIGKILL)
	case waited > limit:
		n.srun.signal(syscall.SIGTERM)
	}
}
