package supervise

import (
	"crypto/rand"
	"encoding/json"
	"io"
	"net"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

const (
	notesVariable = "RINGD_TASK_NOTES"
	// A note is read within these limits.
	noteWithin, mostNoteBytes = 2 * time.Second, wire.MaxMessage
	// relatedWithin is how long a child's exception explains what follows it.
	relatedWithin = time.Minute
)

// A note is what ringd's Python package says of a rank that it is loaded in, with or without a group.
type note struct {
	Mark      string          `json:"mark"`
	Arrived   bool            `json:"arrived"`
	Stepped   bool            `json:"stepped"`
	Modules   []string        `json:"modules"`
	Exception *wire.Exception `json:"exception"`
	// HasNoThreads, beside an exception, says that Python will wait for none before it exits, so that none can be saving.
	HasNoThreads bool `json:"has_no_threads"`
}

// listenForNotes returns the variable that names its socket. Without one, the ranks only say less.
func (s *supervisor) listenForNotes() string {
	name := "ringd-notes/" + rand.Text()
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: "@" + name, Net: "unix"})
	if err != nil {
		return notesVariable + "="
	}
	go func() {
		for {
			if socket, err := listener.AcceptUnix(); err == nil {
				s.readNote(socket)
			} else {
				time.Sleep(tickTogether) // descriptors have run out
			}
		}
	}()
	return notesVariable + "=" + name
}

// readNote closes the socket once the note has been taken. The sender waits for that, so its note never comes after its exit.
func (s *supervisor) readNote(socket *net.UnixConn) {
	conn, err := wire.NewConn(socket) // which turns other users away
	if err != nil {
		return
	}
	defer conn.Close()
	var said note
	if socket.SetDeadline(time.Now().Add(noteWithin)) == nil && json.NewDecoder(io.LimitReader(socket, mostNoteBytes)).Decode(&said) == nil {
		s.chores <- func() { s.takeNote(said, conn.Pid) }
	}
}

func (s *supervisor) takeNote(said note, pid int) {
	for _, t := range s.tasks {
		r := t.rank
		if r == nil || r.mark != "RINGD_TASK_MARK="+said.Mark || r.isCutShort {
			continue
		}
		now := wire.WallClock()
		if raised := said.Exception; raised != nil && !r.knowsCauseOf(raised, pid) {
			raised.At, r.exception, r.raiser = now, raised, pid
		}
		if said.Exception != nil && said.HasNoThreads {
			s.look(r)
			r.saves.Finished(pid)
		}
		if len(said.Modules) > len(r.modules) {
			r.modules = said.Modules
		}
		t.state.Arrived, t.state.Stepped = t.state.Arrived || said.Arrived, t.state.Stepped || said.Stepped
		t.daemon.Tell(t.state)
	}
}

// knowsCauseOf reports whether an exception only repeats, or follows from, one that the rank has had.
func (r *rank) knowsCauseOf(raised *wire.Exception, pid int) bool {
	isParents := slices.Contains([]string{"ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "CalledProcessError"}, raised.Type)
	isFollower := isParents || (raised.FromPeers && pid != r.pid)
	return r.exception != nil && (pid == r.raiser || (isFollower && wire.WallClock()-r.exception.At < relatedWithin))
}
