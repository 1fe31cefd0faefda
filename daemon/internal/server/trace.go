package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ringd/ringd/daemon/internal/tracing"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// traceWithin is how long the writing node waits for others that have gone quiet, once its own ranks are gone.
const traceWithin = time.Second

// launchTrace is this node's part in a launch's trace. It is kept, so that a program which connects again adds to the file.
type launchTrace struct {
	path string
	// recorder is nil while no epoch is traced. recording counts those that have yet to deliver everything.
	recorder  *tracing.Recorder
	recording int
	// writer is the first node of the newest whole group, for as long as it is in it.
	writer wire.Node
	// timeline is nil on the other nodes. awaited holds the nodes that may still send to it.
	timeline *tracing.Timeline
	awaited  map[uint64]bool
	heardAt  time.Duration
}

// startTrace is called when the window is there and the ranks do not have it yet.
func (g *group) startTrace(clients []*client) {
	launch := g.Layout.Job
	t := g.server.traces[launch]
	if t == nil {
		path := g.server.settings.Trace
		if len(clients) > 0 {
			path = cmp.Or(clients[0].Join.Trace, path)
		}
		if path == "" || g.Layout.Name != "" {
			return
		}
		g.server.forgetTraces()
		t = &launchTrace{path: path}
		g.server.traces[launch] = t
	}
	if g.Layout.Name == "" {
		g.chooseWriter(t)
	}
	if t.recorder == nil {
		s := g.server
		recorder := tracing.NewRecorder(launch, func(batch *tracing.Batch) (time.Duration, error) { return s.deliverTrace(t, batch) }, s.log)
		t.recorder, t.recording = recorder, t.recording+1
		s.background(func() { s.record(t, recorder) })
	}
	t.recorder.Attach(g.window, g.Layout, g.Topology.Ranks[g.Topology.Self])
}

func (s *Server) forgetTraces() {
	for launch, t := range s.traces {
		if t.recording == 0 {
			delete(s.traces, launch)
		}
	}
}

func (g *group) chooseWriter(t *launchTrace) {
	if g.Layout.NodeIndex(t.writer.Boot) < 0 {
		t.writer = g.Layout.Nodes[0]
	}
	if !g.server.isSelf(t.writer) {
		return
	}
	if t.timeline == nil {
		path := t.path
		if g.Layout.Epoch > 0 {
			// The first writer is lost, and its file may be this very one.
			path = fmt.Sprintf("%s.epoch%d", path, g.Layout.Epoch)
		}
		t.timeline = tracing.NewTimeline(path)
	}
	t.awaited = map[uint64]bool{}
	for _, node := range g.Layout.Nodes {
		if !g.server.isSelf(node) {
			t.awaited[node.Boot] = true
		}
	}
}

// stopTrace is called as the epoch retires.
func (g *group) stopTrace() {
	launch := g.Layout.Job
	t := g.server.traces[launch]
	if t == nil || t.recorder == nil || g.window == nil {
		return
	}
	t.recorder.Detach(g.window)
	// A next epoch would be installed before the lock is free again.
	go g.server.locked(func() {
		for other := range g.server.node.Groups() {
			if other.Layout.Job == launch {
				return
			}
		}
		if t.recorder != nil {
			t.recorder.End()
			t.recorder = nil
		}
	})
}

func (g *group) traceFault(fault *wire.Fault) {
	if t := g.server.traces[g.Layout.Job]; t != nil && t.recorder != nil {
		t.recorder.Fault(fault)
	}
}

func (s *Server) record(t *launchTrace, recorder *tracing.Recorder) {
	recorder.Run()
	ended := shm.Now()
	s.waitUntil(func() bool {
		return t.recorder != nil || len(t.awaited) == 0 || shm.Now()-max(ended, t.heardAt) > traceWithin
	})
	s.locked(func() { t.recording-- })
}

func (s *Server) deliverTrace(t *launchTrace, batch *tracing.Batch) (clock time.Duration, err error) {
	var writer wire.Node
	var own bool
	if s.locked(func() { writer, own = t.writer, s.isSelf(t.writer) }); own {
		batch.Offset = 0
		return s.answerTrace(writer, batch), nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), exitGrace)
	defer cancel()
	for {
		// The writer may not have the epoch yet.
		if err = s.call(ctx, writer, question{Trace: batch}, &clock); err != nil || clock != 0 {
			return clock, err
		}
		select {
		case <-time.After(tickEvery):
		case <-ctx.Done():
			return 0, errors.New(writer.Host + " writes no trace of this launch; give all ranks the same --trace")
		}
	}
}

// answerTrace returns this node's clock, or zero if it writes no such trace.
func (s *Server) answerTrace(from wire.Node, batch *tracing.Batch) time.Duration {
	var t *launchTrace
	var timeline *tracing.Timeline
	s.locked(func() {
		if t = s.traces[batch.Launch]; t != nil {
			timeline = t.timeline
		}
	})
	if timeline == nil {
		return 0
	}
	if len(batch.Runs)+len(batch.Marks) > 0 || batch.Last {
		if err := timeline.Write(from.Host, batch); err != nil {
			s.log.Warn("the trace ends here; the job goes on", "error", err)
		}
		s.locked(func() {
			if t.heardAt = shm.Now(); batch.Last {
				delete(t.awaited, from.Boot)
			}
		})
	}
	return shm.NodeClock()
}

// traceSettled reports whether a launch's last spans have reached the file. A rank that leaves early does not
// wait for the others: the last one will.
func (s *Server) traceSettled(launch string, waited time.Duration) bool {
	t := s.traces[launch]
	return t == nil || t.recording == 0 || (t.recorder != nil && waited > fateWithin+tickEvery)
}
