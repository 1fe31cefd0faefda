// Package mpi watches a program whose calls a real MPI carries.
//
// Such a program may make millions of calls in a second, on any number of communicators. So its calls are only logged where they
// are made, and no communicator gets a group of its own. program.go follows the log, compare.go compares the collectives by their
// digests, and the daemons learn of a call only if the rank stays in it. The package watch then judges faults and ends a lost job.
package mpi

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/watch"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

const (
	tickEvery = 100 * time.Millisecond
	// A rank stands still once it has been in one call, or outside any, for stillTicks.
	stillTicks = 2
	// explainWithin is how long an error of MPI's waits for its cause. settleWithin is how long a rank that has finished waits
	// for its neighbours, and raiseWithin how much longer if they differ.
	explainWithin, settleWithin, raiseWithin = 1500 * time.Millisecond, time.Second, 3 * time.Second
	// marksPerRelay keeps even probes within wire.MaxRelay.
	marksPerRelay = 256
	mostRelays    = 1024
)

// Log is where the program's threads note their calls. Only one goroutine at a time uses it.
type Log interface {
	Code
	// Drain gives up the events since the last time, apart from those of a Message or Finalize.
	Drain(take func(*Event))
	// Progress counts the calls that have begun, and says whether the newest is still running. Current is that call.
	Progress() (calls uint64, isInside bool)
	Current() *Event
}

// Watcher watches this process's MPI. Its methods may be called from any goroutine.
type Watcher struct {
	comm   *comm.Comm
	order  *watch.Order
	relays chan *wire.Relay
	// closing ends run, which then closes closed.
	closing, closed chan struct{}

	// mu guards the rest.
	mu      sync.Mutex
	log     Log
	program *program
	// The log has shown these calls and isInside for the last still ticks.
	calls    uint64
	isInside bool
	still    int
}

// Open takes a group with the ranks of MPI_COMM_WORLD. isUnsure says that some rank's log may lack calls.
func Open(c *comm.Comm, log Log, isUnsure bool) *Watcher {
	w := &Watcher{comm: c, log: log, program: newProgram(c.Engine().Layout, c.Rank(), log), order: watch.Open(c, wire.MPI),
		relays: make(chan *wire.Relay, mostRelays), closing: make(chan struct{}), closed: make(chan struct{})}
	w.program.isUnsure = isUnsure
	c.ShowMPI(new(wire.MPIState))
	c.OnRelay(func(relay *wire.Relay) {
		select {
		case w.relays <- relay:
		default: // a later mark covers the same calls
		}
	})
	go w.run()
	return w
}

// Drain makes room in the log.
func (w *Watcher) Drain() { w.step(func() {}) }

// step brings the program up to date, changes it, and acts on what has come of that.
func (w *Watcher) step(change func()) {
	w.mu.Lock()
	p := w.program
	w.log.Drain(p.take)
	change()
	outbox, fault, warnings := maps.Clone(p.outbox), p.fault, p.warnings
	clear(p.outbox)
	p.warnings = nil
	w.mu.Unlock()

	for rank, marks := range outbox {
		for some := range slices.Chunk(marks, marksPerRelay) {
			if data, err := wire.Marshal(some); err == nil {
				w.comm.Relay(rank, data)
			}
		}
	}
	for _, warning := range warnings {
		w.comm.Settings().Logger(process.Stderr).Warn(warning)
	}
	if fault != nil {
		w.order.Raise(*fault)
	}
}

func (w *Watcher) run() {
	defer close(w.closed)
	ticker := time.NewTicker(tickEvery)
	defer ticker.Stop()
	for {
		select {
		case <-w.closing:
			return
		case relay := <-w.relays:
			var marks []mark
			if wire.Unmarshal(relay.Data, &marks) == nil {
				w.step(func() { w.program.hear(relay.From, marks) })
			}
		case <-ticker.C:
			w.tick()
		}
	}
}

func (w *Watcher) tick() {
	var state *wire.MPIState
	w.step(func() {
		w.program.tick()
		state = w.follow()
	})
	if state != nil {
		w.comm.ShowMPI(state)
	}
}

// follow tells the order how the program is getting on. It returns the state that the daemon must hear, if that has changed.
func (w *Watcher) follow() *wire.MPIState {
	wasStill := w.still >= stillTicks
	w.still++
	if w.look() {
		w.still = 0
	}
	switch {
	case wasStill && w.still == 0:
		return new(wire.MPIState)
	case w.still != stillTicks:
		return nil
	case !w.isInside:
		return w.program.state(nil)
	}
	current := w.log.Current()
	if calls, _ := w.log.Progress(); calls != w.calls {
		return nil // it was overwritten as it was read
	}
	return w.program.state(current)
}

// look reports whether the program has begun or ended any call since the last look.
func (w *Watcher) look() (hasMoved bool) {
	calls, isInside := w.log.Progress()
	if calls != w.calls {
		w.order.Advance(calls - w.calls)
	}
	hasMoved, w.calls, w.isInside = calls != w.calls || isInside != w.isInside, calls, isInside
	var report watch.Report
	if isInside {
		report.Awaits = wire.AwaitsCollective
	}
	_, _ = w.order.Follow(report) // the order ends the rank for a fault
	return hasMoved
}

// Explain is for a collective that MPI has failed. It gives the comparison time to name the cause, before MPI ends the job.
func (w *Watcher) Explain() {
	w.step(w.program.hurry)
	w.await(explainWithin, func() bool { return false })
}

// Close is for a program that has finalized MPI. It waits briefly for the last calls to be compared, and leaves the group.
func (w *Watcher) Close() error {
	p := w.program
	isSettled := func() bool {
		p.hurry()
		return len(p.unsettled) == 0
	}
	w.await(settleWithin, isSettled)
	w.await(raiseWithin, func() bool { return !p.differs() })
	close(w.closing)
	<-w.closed
	w.order.Close()
	return w.comm.Close()
}

// await returns once a condition holds, a fault has ended the group, or a time has passed.
func (w *Watcher) await(limit time.Duration, condition func() bool) {
	for deadline := time.Now().Add(limit); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		running := w.comm.Engine()
		isOver := running.View().Faults.Ending() != nil || running.Err() != nil
		w.step(func() {
			w.look() // after which the order knows of that fault
			isOver = isOver || condition()
		})
		if isOver {
			return
		}
	}
}
