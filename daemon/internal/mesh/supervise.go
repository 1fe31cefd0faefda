package mesh

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/daemon/internal/liveness"
	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/transport"
)

const (
	beatsPerDeadAfter = 10
	minBeat, maxBeat  = 10 * time.Millisecond, time.Second
	// A connection that is silent for stallBeats is raced by a fresh one, which does not sit in TCP's
	// back-off. Replacing it would fail its calls, so if it has any it gets maxStrikes beats to recover.
	stallBeats, maxStrikes = 2, 4

	// A report of silence follows pingCount gossip pings, pingGap apart.
	pingCount, pingGap = 4, 100 * time.Millisecond

	idleAfter = 2 * time.Second
	// abandonAfter times DeadAfter is how long messages wait for a silent peer that nobody watches.
	abandonAfter = 3
	redialPause  = 20 * time.Millisecond
	// dialSpell is how often a dial that keeps failing reports its errors.
	dialSpell = 5 * time.Second
)

var errStalled = errors.New("it stalled and was replaced")

// beat is the period of a link's heartbeats.
func (m *Mesh) beat() time.Duration {
	return min(max(m.config.DeadAfter/beatsPerDeadAfter, minBeat), maxBeat)
}

type dialResult struct {
	conn *transport.Conn
	err  error
}

// supervisor is the state of the goroutine that keeps one link connected and judges its peer.
type supervisor struct {
	*link
	ctx      context.Context
	dialled  chan dialResult // nil unless a dial is running
	pinged   chan bool       // nil unless pings are running
	lastDial time.Time
	broke    bool // watchers have yet to hear that the peer outlived a connection

	answeredBefore bool // the previous round of pings was answered
}

func (l *link) supervise() {
	ctx, cancel := context.WithCancel(l.mesh.ctx)
	defer cancel()
	s := &supervisor{link: l, ctx: ctx}
	s.startDial()
	timer := time.NewTimer(l.beat)
	defer timer.Stop()

	var broken chan error
	for running := true; running; {
		var step func()
		select {
		case <-ctx.Done():
			step = func() { s.retire(errClosed) }
		case result := <-s.dialled:
			step = func() { s.onDial(result) }
		case err := <-broken:
			step = func() { s.onBreak(err) }
		case answered := <-s.pinged:
			step = func() { s.onPings(answered) }
		case <-timer.C:
			step = func() { timer.Reset(s.onBeat()) }
		}
		l.mesh.mu.Lock()
		step()
		running, broken = l.mesh.links[l.peer.Boot] == l, nil
		if l.session != nil {
			broken = l.session.broken
		}
		l.mesh.mu.Unlock()
	}
}

func (s *supervisor) startDial() {
	if s.dialled != nil {
		return
	}
	dialled, delay := make(chan dialResult), redialPause-time.Since(s.lastDial)
	s.dialled, s.lastDial = dialled, time.Now()
	go func() {
		time.Sleep(delay)
		ctx, cancel := context.WithTimeout(s.ctx, dialSpell)
		defer cancel()
		conn, err := s.mesh.reach(netaddr.WithSmallSegments(ctx), s.peer, purposeControl)
		select {
		case dialled <- dialResult{conn, err}:
		case <-s.ctx.Done():
			if err == nil {
				discard(conn)
			}
		}
	}()
}

func (s *supervisor) stalled() bool {
	patience := stallBeats * s.beat
	if len(s.watchers) == 0 {
		patience *= s.mesh.scale() // the whole job may be calling this peer, and redialling it would only slow it down
	}
	return s.session == nil || s.clock.Now()-s.session.heard > patience
}

func (s *supervisor) onDial(result dialResult) {
	s.dialled, s.dialErr = nil, result.err
	if result.err != nil {
		if IsGone(result.err) {
			s.setState(liveness.Gone)
			s.retire(result.err)
		} else if s.stalled() && time.Since(s.lastDial) >= dialSpell {
			s.startDial()
		}
		return
	}
	s.heard = s.clock.Now()
	if old := s.session; old != nil {
		old.strikes++
		if !s.stalled() || s.hasSentCalls() && old.strikes < maxStrikes {
			discard(result.conn)
			s.setState(liveness.Alive)
			return
		}
		s.detach(errStalled)
		s.broke = true
	}
	s.attach(result.conn)
	if s.broke || s.state != liveness.Alive {
		s.state, s.broke = liveness.Alive, false
		s.report(liveness.Alive)
	}
}

func (s *supervisor) onBreak(err error) {
	s.detach(err)
	s.broke = true
	if len(s.watchers) == 0 && len(s.unsent) == 0 {
		s.retire(err)
		return
	}
	s.startDial()
}

// onBeat returns the time until it is due again.
func (s *supervisor) onBeat() time.Duration {
	deadAfter := s.mesh.config.DeadAfter
	silence := s.clock.Now() - s.heard
	if len(s.watchers) == 0 && len(s.calls) == 0 && time.Since(s.used) > idleAfter {
		if s.queued == 0 || silence > abandonAfter*deadAfter {
			s.retire(nil)
			return s.beat
		}
	}
	if len(s.unsent) == 0 {
		s.enqueueControl(frame{kind: framePing})
	}
	if s.stalled() {
		s.startDial()
	}
	if silence < deadAfter {
		return min(s.beat, deadAfter-silence)
	}
	// While a large job starts, all of it calls on the leader, which may then be slow to answer anyone.
	if time.Since(s.mesh.opened) >= s.mesh.scale()*deadAfter {
		s.startPings()
	}
	return s.beat
}

// startPings always takes its full time. A peer that has just come back answers gossip first, and
// must not be called blocked before its link has had a chance.
func (s *supervisor) startPings() {
	if s.pinged != nil {
		return
	}
	pinged := make(chan bool, 1)
	s.pinged = pinged
	go func() {
		var answered atomic.Bool
		for range pingCount {
			go func() { answered.CompareAndSwap(false, s.mesh.gossip.ping(s.peer)) }()
			time.Sleep(pingGap)
		}
		pinged <- answered.Load()
	}()
}

func (s *supervisor) onPings(answered bool) {
	s.pinged = nil
	answeredTwice := answered && s.answeredBefore
	s.answeredBefore = answered
	switch {
	case s.clock.Now()-s.heard < s.mesh.config.DeadAfter:
		s.answeredBefore = false
	case !answered:
		s.setState(liveness.Silent)
	case s.state != liveness.Silent || answeredTwice: // a first answer after silence is usually an outage ending
		s.setState(liveness.Blocked)
	}
}

// retire ends the link. The next message for the peer starts a new one.
func (s *supervisor) retire(cause error) {
	for id := range s.calls {
		s.finishCall(id, callResult{err: cause})
	}
	s.detach(cause)
	s.unsent = nil
	delete(s.mesh.links, s.peer.Boot)
}
