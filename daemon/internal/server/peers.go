package server

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/ringd/ringd/daemon/internal/datapath"
	"github.com/ringd/ringd/daemon/internal/epoch"
	"github.com/ringd/ringd/daemon/internal/mesh"
	"github.com/ringd/ringd/daemon/internal/restart"
	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/daemon/internal/tracing"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/wire"
)

// fetchAfter is how long a node waits to get an epoch in the usual way, once a neighbour has spoken of it.
const fetchAfter = 300 * time.Millisecond

// question is a call to another daemon. One field besides ID is set.
type question struct {
	ID       epoch.ID             `msgpack:"id"`
	Register *roster.Registration `msgpack:"register"`
	Fetch    bool                 `msgpack:"fetch"`
	Exchange *epoch.State         `msgpack:"exchange"`
	Survey   *surveyOrder         `msgpack:"survey"`
	Trace    *tracing.Batch       `msgpack:"trace"`
	Behind   *traceOrder          `msgpack:"behind"`
	Inquiry  *inquiry             `msgpack:"inquiry"`
	// Finished asks which rank has ended for good on that node.
	Finished bool `msgpack:"finished"`
}

// notice is a message to another daemon. One field is set.
type notice struct {
	Epoch   *epoch.Message   `msgpack:"epoch,omitempty"`
	Restart *restart.Message `msgpack:"restart,omitempty"`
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
	s.mesh, err = mesh.Open(mesh.Config{Alias: alias, JobID: s.job.ID, Secret: s.job.Secret, Seeds: s.job.Seeds, Host: s.local.Host,
		Interface: s.settings.Interface, PortLow: s.settings.PortRange.Low, PortHigh: s.settings.PortRange.High,
		Encrypt: s.settings.Encrypt, RDMA: s.offersRDMA(), DeadAfter: s.settings.DeadAfter, Nodes: nodes, Log: s.log,
		OnMessage: s.onMessage, OnCall: s.onCall, OnStream: s.onStream})
	return err
}

func (s *Server) self() wire.Node {
	if s.mesh != nil {
		return s.mesh.Self()
	}
	return s.local
}

func (s *Server) isSelf(node wire.Node) bool {
	return node.Boot == s.local.Boot || node.Boot == s.self().Boot
}

func (s *Server) post(to wire.Node, m notice) {
	if payload, err := wire.Marshal(m); err != nil {
		s.log.Error("cannot send to a peer", "peer", to.Host, "error", err)
	} else {
		s.mesh.Send(to, payload)
	}
}

// call must be made without the lock.
func (s *Server) call(ctx context.Context, to wire.Node, q question, answer any) error {
	payload, err := wire.Marshal(q)
	if err != nil {
		return err
	}
	s.mu.Lock()
	network, self, local := s.mesh, s.self(), s.isSelf(to)
	s.mu.Unlock()
	switch {
	case local:
		payload = s.onCall(ctx, self, payload)
	case network == nil:
		return errors.New("this daemon has no network")
	default:
		if payload, err = network.Call(ctx, to, payload); err != nil {
			return err
		}
	}
	return wire.Unmarshal(payload, answer)
}

func (s *Server) onMessage(from wire.Node, payload []byte) {
	var heard notice
	if err := wire.Unmarshal(payload, &heard); err != nil {
		s.log.Warn("dropped a message", "from", from.Host, "error", err)
		return
	}
	s.locked(func() {
		if heard.Restart != nil {
			s.node.HearOfRestart(from, heard.Restart)
		} else if heard.Epoch != nil {
			s.node.HearOfEpoch(from, heard.Epoch)
		}
	})
}

// fetch joins an epoch whose announcement this node has missed, if only to say that its ranks are gone.
func (s *Server) fetch(from wire.Node, id epoch.ID) {
	var had bool
	if s.locked(func() { had = s.node.Had(id) }); had {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), s.settings.DeadAfter)
	defer cancel()
	var layout *wire.Layout
	if s.call(ctx, from, question{ID: id, Fetch: true}, &layout) == nil && layout != nil {
		s.locked(func() { s.node.Install(layout) })
	}
}

func (s *Server) onCall(ctx context.Context, from wire.Node, payload []byte) []byte {
	var q question
	var answer any
	switch err := wire.Unmarshal(payload, &q); {
	case err != nil:
		s.log.Warn("dropped a call", "from", from.Host, "error", err)
	case q.Register != nil:
		answer = s.announcement.of(s.answerRegistration(ctx, from, q.Register))
	case q.Trace != nil:
		answer = s.answerTrace(from, q.Trace)
	case q.Finished:
		s.locked(func() { answer = s.node.Finished() })
	case q.Behind != nil:
		answer = s.answerTraceOrder(ctx, q.Behind)
	case q.Inquiry != nil:
		answer = s.answerInquiry(ctx, q.Inquiry)
	case q.Survey != nil:
		answer = s.answerSurvey(ctx, from, &q)
	default:
		s.locked(func() { answer = s.answerAboutEpoch(from, &q) })
	}
	encoded, err := wire.Marshal(answer)
	if err != nil {
		s.log.Error("cannot answer a peer", "peer", from.Host, "error", err)
	}
	return encoded
}

func (s *Server) answerAboutEpoch(from wire.Node, q *question) any {
	machine := s.node.Ended(q.ID)
	if g, node := s.node.GroupWith(q.ID, from); g != nil {
		machine = g.Machine
		g.Tell(func(m *epoch.Machine) { m.Hear(node, &epoch.Message{State: q.Exchange}) })
	}
	switch {
	case machine == nil:
		return nil
	case q.Fetch:
		return machine.Layout
	}
	return machine.State()
}

// onStream waits for the stream's epoch, which the dialling node may have got first.
func (s *Server) onStream(from wire.Node, encoded []byte, conn net.Conn) {
	var label streamLabel
	waiting := wire.Unmarshal(encoded, &label) == nil
	for start := time.Now(); waiting && time.Since(start) < s.settings.Timeout; time.Sleep(min(time.Since(start)/4+time.Millisecond, tickEvery)) {
		s.mu.Lock()
		g, node := s.node.GroupWith(label.ID, from)
		if waiting = !s.node.Had(label.ID); g != nil && resources(g).path != nil {
			resources(g).path.Accept(node, label.Link, conn)
			s.mu.Unlock()
			return
		}
		s.mu.Unlock()
	}
	_ = conn.Close()
}
