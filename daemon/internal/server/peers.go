package server

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/ringd/ringd/daemon/internal/agree"
	"github.com/ringd/ringd/daemon/internal/mesh"
	"github.com/ringd/ringd/daemon/internal/roster"
	"github.com/ringd/ringd/daemon/internal/tracing"
	"github.com/ringd/ringd/internal/wire"
)

// fetchAfter is how long a node waits to get an epoch in the usual way, once a neighbour has spoken of it.
const fetchAfter = 300 * time.Millisecond

// message needs no answer.
type message struct {
	ID        epochID        `msgpack:"id"`
	State     *state         `msgpack:"state"`
	WantState bool           `msgpack:"want_state"`
	Vote      *agree.Message `msgpack:"vote"`
	// Outdated says that the sender is in a later epoch, and no longer knows how this one ended.
	Outdated bool `msgpack:"outdated"`
}

// question is a call to another daemon. One field besides ID is set.
type question struct {
	ID       epochID              `msgpack:"id"`
	Register *roster.Registration `msgpack:"register"`
	Fetch    bool                 `msgpack:"fetch"`
	Exchange *state               `msgpack:"exchange"`
	Survey   *surveyOrder         `msgpack:"survey"`
	Trace    *tracing.Batch       `msgpack:"trace"`
	// Finished asks which rank has ended for good on that node.
	Finished bool `msgpack:"finished"`
}

type streamLabel struct {
	ID     epochID `msgpack:"id"`
	Stream int     `msgpack:"stream"`
}

// openMesh opens the daemon's one network port, on first need.
func (s *Server) openMesh(nodes int) (err error) {
	if s.mesh != nil {
		return nil
	}
	if len(s.job.Secret) == 0 {
		return errors.New("this node's daemon was started for a job on one node, but this one has ranks elsewhere")
	}
	s.mesh, err = mesh.Open(mesh.Config{JobID: s.job.ID, Secret: s.job.Secret, Seeds: s.job.Seeds, Host: s.local.Host,
		Interface: s.settings.Interface, PortLow: s.settings.PortRange.Low, PortHigh: s.settings.PortRange.High,
		Encrypt: s.settings.Encrypt, DeadAfter: s.settings.DeadAfter, Nodes: nodes, Log: s.log,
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

func (e *epoch) send(node int, m message) {
	m.ID = e.id()
	e.post(e.layout.Nodes[node], m)
}

func (s *Server) post(to wire.Node, m message) {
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

// find returns a present epoch and a peer's place in it, or nil.
func (s *Server) find(id epochID, peer wire.Node) (*epoch, int) {
	if e := s.epochs[id.Group]; e != nil && e.id() == id {
		if node := e.layout.NodeIndex(peer.Boot); node >= 0 {
			return e, node
		}
	}
	return nil, -1
}

func (s *Server) onMessage(from wire.Node, payload []byte) {
	var m message
	if err := wire.Unmarshal(payload, &m); err != nil {
		s.log.Warn("dropped a message", "from", from.Host, "error", err)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	e, node := s.find(m.ID, from)
	switch {
	case e != nil:
		e.hear(node, &m)
	case s.past.had(m.ID):
		s.answerFromThePast(from, &m)
	case m.WantState:
		time.AfterFunc(fetchAfter, func() { s.fetch(from, m.ID) })
	}
}

func (e *epoch) hear(node int, m *message) {
	if m.State != nil {
		e.mergeFrom(node, m.State)
	}
	switch {
	case e.ctx.Err() != nil:
	case m.Outdated:
		e.abandon("the other ranks went on without it")
	case m.Vote != nil:
		e.step(node, *m.Vote)
	case m.WantState:
		e.send(node, message{State: &e.state})
	}
}

// mergeFrom does not believe a node that has been given up: it thinks the same of everyone else.
func (e *epoch) mergeFrom(node int, theirs *state) {
	if !has(e.state.Dead, node) {
		e.merge(*theirs)
	}
}

// answerFromThePast tells a straggler how an epoch ended. Only greetings and votes get an answer, and a
// decision is answered by none, so two graves never talk to each other.
func (s *Server) answerFromThePast(to wire.Node, m *message) {
	if m.Vote == nil && !m.WantState {
		return
	}
	grave := s.past.grave(m.ID)
	if grave == nil {
		s.post(to, message{ID: m.ID, Outdated: s.past.had(epochID{m.ID.Group, m.ID.Epoch + 1})})
		return
	}
	s.post(to, message{ID: m.ID, State: &grave.state})
	if _, decided := grave.machine.Decided(); decided && m.Vote != nil && grave.machine.Step(grave.layout.NodeIndex(to.Boot), *m.Vote) == nil {
		for _, envelope := range grave.machine.Outbox() {
			s.post(grave.layout.Nodes[envelope.To], message{ID: m.ID, Vote: &envelope.Message})
		}
	}
}

// fetch joins an epoch whose announcement this node has missed, if only to say that its ranks are gone.
func (s *Server) fetch(from wire.Node, id epochID) {
	var had bool
	if s.locked(func() { had = s.past.had(id) }); had {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), s.settings.DeadAfter)
	defer cancel()
	var layout *wire.Layout
	if s.call(ctx, from, question{ID: id, Fetch: true}, &layout) == nil && layout != nil {
		s.locked(func() { s.install(layout) })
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
		s.locked(func() { answer = s.finished })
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
	var known grave
	if e, node := s.find(q.ID, from); e != nil {
		if q.Exchange != nil {
			e.mergeFrom(node, q.Exchange)
		}
		known = grave{layout: e.layout, state: e.state}
	} else if buried := s.past.grave(q.ID); buried != nil {
		known = *buried
	}
	if q.Fetch {
		return known.layout
	}
	return known.state
}

// onStream waits for the stream's epoch, which the dialling node may have got first.
func (s *Server) onStream(from wire.Node, encoded []byte, conn net.Conn) {
	var label streamLabel
	waiting := wire.Unmarshal(encoded, &label) == nil
	for start := time.Now(); waiting && time.Since(start) < s.settings.Timeout; time.Sleep(min(time.Since(start)/4+time.Millisecond, tickEvery)) {
		s.mu.Lock()
		e, node := s.find(label.ID, from)
		if waiting = !s.past.had(label.ID); e != nil && e.path != nil {
			e.path.Accept(node, label.Stream, conn)
			s.mu.Unlock()
			return
		}
		s.mu.Unlock()
	}
	_ = conn.Close()
}
