package comm

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/heap"
	"github.com/ringd/ringd/client/internal/python"
	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

const watchEvery = 250 * time.Millisecond

// daemon is a rank's one connection to its node's daemon. The rank's group and all its subgroups share it, each in a
// seat, and it ends when they have all left.
type daemon struct {
	conn *wire.Conn
	// hungUp closes when the connection has ended.
	hungUp chan struct{}
	// heap comes with the first epoch, under the first session's lock.
	heap   *heap.Heap
	health health

	mu       sync.Mutex
	sessions map[int]*session
	seats    int
	// lost says why the daemon has been given up, such as "died".
	lost string
}

// newSession takes over a connection on which the daemon has accepted a Join.
func newSession(conn *wire.Conn, j job.Job, s settings.Settings) *session {
	d := &daemon{conn: conn, hungUp: make(chan struct{}), sessions: map[int]*session{}}
	first := d.seat(s)
	go d.listen(j, s)
	go d.watch(s.DeadAfter)
	return first
}

// seat starts a session.
func (d *daemon) seat(s settings.Settings) *session {
	session := &session{daemon: d, settings: s, placed: make(chan *epoch, 1), ended: make(chan struct{}), settled: make(chan struct{}, 1)}
	session.timeout.Store(int64(s.Timeout))
	d.mu.Lock()
	defer d.mu.Unlock()
	session.seat, d.sessions[d.seats] = d.seats, session
	d.seats++
	if d.lost != "" {
		session.daemonLost(d.lost)
	}
	return session
}

func (d *daemon) unseat(s *session) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.sessions, s.seat)
	if len(d.sessions) > 0 {
		return
	}
	d.conn.Close()
	if d.heap != nil {
		d.heap.Release()
	}
}

func (d *daemon) listen(j job.Job, given settings.Settings) {
	defer close(d.hungUp)
	for {
		var reply wire.Reply
		files, err := d.conn.Receive(&reply, 0)
		if err != nil {
			d.giveUp("died")
			return
		}
		attach.PrintLog(&reply)
		if reply.WantSecret {
			go attach.ShareSecret(d.conn, j, given)
		}
		d.mu.Lock()
		s := d.sessions[reply.Seat]
		d.mu.Unlock()
		if s == nil {
			wire.CloseFiles(files)
		} else {
			s.hear(&reply, files)
		}
	}
}

// watch gives up on a daemon that stays stopped. It counts ticks, not time, so that a suspended job is no fault.
func (d *daemon) watch(deadAfter time.Duration) {
	watched := process.Watch(d.conn.Pid)
	defer watched.Close()
	ticker := time.NewTicker(watchEvery)
	defer ticker.Stop()
	for stopped := time.Duration(0); stopped <= deadAfter; {
		select {
		case <-d.hungUp:
			return
		case <-ticker.C:
		}
		stopped += watchEvery
		if watched.State() != process.Stopped {
			stopped = 0
		}
	}
	d.giveUp(fmt.Sprintf("has been stopped for %v", deadAfter))
}

func (d *daemon) giveUp(how string) {
	d.mu.Lock()
	d.lost = how
	sessions := slices.Collect(maps.Values(d.sessions))
	d.mu.Unlock()
	for _, s := range sessions {
		s.daemonLost(how)
	}
}

// answer says where the program is. It needs no help from the program, which may hang.
func (s *session) answer(inquiry *wire.Inquiry) {
	found := python.Whereabouts()
	found.ID, found.Moved = inquiry.ID, true
	if current := s.epoch(); current != nil && inquiry.Call > 0 {
		site := current.engine.Site(inquiry.Call - 1)
		found.Moved = site == engine.Unnoted
		if site != nil && !found.Moved {
			found.Site = wire.Name(*site)
		}
	}
	s.send(wire.Request{Whereabouts: &found})
}
