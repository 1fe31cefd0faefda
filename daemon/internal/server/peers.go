package server

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/ringd/ringd/daemon/internal/datapath"
	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/launch"
	"github.com/ringd/ringd/daemon/internal/mesh"
	"github.com/ringd/ringd/daemon/internal/tracing"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/wire"
)

// question is a call to another daemon: a batch of a trace, or else a question for its launches.
type question struct {
	Launch launch.Question `msgpack:"launch"`
	Trace  *tracing.Batch  `msgpack:"trace"`
}

type streamLabel struct {
	ID   epoch.ID       `msgpack:"id"`
	Link datapath.Label `msgpack:"link"`
}

// openMesh opens the daemon's one network port, on first need.
func (s *Server) openMesh(nodes int) (err error) {
	if s.mesh != nil {
		return nil
	}
	if len(s.job.Secret) == 0 {
		return errors.New("this node's daemon was started for a job on one node, but this one has ranks elsewhere")
	}
	var alias func(context.Context, string) string
	if s.job.Allocation != "" {
		alias = job.NodeAddr
	}
	s.mesh, err = mesh.Open(mesh.Config{Alias: alias, JobID: s.job.ID, Secret: s.job.Secret, Seeds: s.job.Seeds, Boot: s.local.Boot, Host: s.local.Host,
		Interface: s.settings.Interface, PortLow: s.settings.PortRange.Low, PortHigh: s.settings.PortRange.High,
		Encrypt: s.settings.Encrypt, RDMA: s.offersRDMA(), DeadAfter: s.settings.DeadAfter, Nodes: nodes, Log: s.log,
		// A latecomer takes a node whose daemon has no known successor for ended, and a rebooted node needs any peer.
		JoinAtOnce: s.settings.MinRanks > 0 || s.node.Rejoins(),
		OnMessage:  s.onMessage, OnCall: s.onCall, OnStream: s.onStream})
	return err
}

func (s *Server) post(to wire.Node, m launch.Message) {
	if payload, err := wire.Marshal(m); err != nil {
		s.log.Error("cannot send to a peer", "peer", to.Host, "error", err)
	} else {
		s.mesh.Send(to, payload)
	}
}

func (s *Server) startCall(a *launch.Call) {
	ctx, cancel := context.WithCancel(context.Background())
	s.calls[a] = cancel
	network := s.mesh
	work := func() {
		defer cancel()
		answer := new(launch.Answer)
		if err := s.findAndCall(ctx, network, a, answer); err != nil {
			answer = &launch.Answer{Err: err, IsGone: mesh.IsGone(err)}
		}
		s.locked(func() {
			delete(s.calls, a)
			a.Then(answer)
		})
	}
	if a.IsOwed {
		s.owe(work)
	} else {
		go work()
	}
}

// findAndCall must be called without the lock.
func (s *Server) findAndCall(ctx context.Context, network *mesh.Mesh, a *launch.Call, answer *launch.Answer) (err error) {
	to := a.To
	if to.Boot == 0 && network != nil {
		findCtx, cancel := context.WithTimeout(ctx, launch.HoldFor)
		defer cancel()
		to, err = network.Find(findCtx, a.Key)
		if err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, a.Within)
	defer cancel()
	return s.call(ctx, to, question{Launch: a.Question}, answer)
}

func (s *Server) sendTrace(ctx context.Context, to wire.Node, batch *tracing.Batch) (clock time.Duration, err error) {
	err = s.call(ctx, to, question{Trace: batch}, &clock)
	return clock, err
}

// call must be made without the lock.
func (s *Server) call(ctx context.Context, to wire.Node, q question, answer any) error {
	payload, err := wire.Marshal(q)
	if err != nil {
		return err
	}
	s.mu.Lock()
	network, self := s.mesh, facts{s}.Self()
	s.mu.Unlock()
	switch {
	case to.Boot == self.Boot:
		payload = s.onCall(ctx, self, payload)
		if payload == nil {
			err = ctx.Err()
		}
	case network == nil:
		err = errors.New("this daemon has no network")
	default:
		payload, err = network.Call(ctx, to, payload)
	}
	if err != nil {
		return err
	}
	return wire.Unmarshal(payload, answer)
}

func (s *Server) onMessage(from wire.Node, payload []byte) {
	var message launch.Message
	if err := wire.Unmarshal(payload, &message); err != nil {
		s.log.Warn("dropped a message", "from", from.Host, "error", err)
		return
	}
	s.locked(func() { s.node.Hear(from, &message) })
}

// onCall returns nil if it has no answer.
func (s *Server) onCall(ctx context.Context, from wire.Node, payload []byte) (encoded []byte) {
	var q question
	err := wire.Unmarshal(payload, &q)
	switch {
	case err != nil:
	case q.Trace != nil:
		encoded, err = wire.Marshal(s.traces.Receive(from, q.Trace))
	default:
		answered := make(chan *launch.Answer, 1)
		s.locked(func() {
			// These lead to further calls, which nobody needs once the asker has given up.
			if (q.Launch.Survey == nil && q.Launch.Behind == nil) || ctx.Err() == nil {
				s.node.Asked(from, &q.Launch, func(answer *launch.Answer) { answered <- answer })
			}
		})
		select {
		case answer := <-answered:
			encoded, err = s.announcement.encode(answer)
		case <-ctx.Done():
		}
	}
	if err != nil {
		s.log.Warn("cannot answer a call", "from", from.Host, "error", err)
	}
	return encoded
}

// announcement spares the leader encoding the same member list for every node.
type announcement struct {
	mu      sync.Mutex
	layout  *wire.Layout
	encoded []byte
	err     error
}

func (a *announcement) encode(answer *launch.Answer) ([]byte, error) {
	if answer.Layout == nil {
		return wire.Marshal(answer)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.layout != answer.Layout {
		a.layout = answer.Layout
		a.encoded, a.err = wire.Marshal(answer)
	}
	return a.encoded, a.err
}

// onStream waits for the stream's epoch, which the dialling node may have got first.
func (s *Server) onStream(from wire.Node, encoded []byte, conn net.Conn) {
	s.pool.MakeRoom(context.Background())
	var label streamLabel
	waiting := wire.Unmarshal(encoded, &label) == nil
	for start := time.Now(); waiting && time.Since(start) < s.settings.Timeout; time.Sleep(min(time.Since(start)/4+time.Millisecond, tickEvery)) {
		s.mu.Lock()
		if g, node := s.node.GroupWith(label.ID, from); g != nil && resources(g).path != nil {
			resources(g).path.Accept(node, label.Link, conn)
			s.mu.Unlock()
			return
		}
		waiting = !s.node.Had(label.ID)
		s.mu.Unlock()
	}
	_ = conn.Close()
}
