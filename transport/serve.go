package transport

import (
	"container/list"
	"errors"
	"net"
	"sync"
	"time"
)

const (
	// maxUnproved bounds the connections that have not proved the key. A newcomer evicts the oldest, so a flood
	// must open this many within one round trip to displace a real peer, which then redials.
	maxUnproved = 512
	// proofTimeout is how long a caller may take to prove the key.
	proofTimeout = 10 * time.Second
	acceptPause  = 20 * time.Millisecond
)

// Serve authenticates the listener's connections until it is closed. Each goes to accept, which owns
// it, on a goroutine of its own.
func (e *Endpoint) Serve(listener net.Listener, accept func(*Conn)) {
	var waiting lobby
	defer waiting.evictDownTo(0)
	for {
		socket, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors or memory, which strangers may be holding
			waiting.evictDownTo(waiting.size() / 2)
			time.Sleep(acceptPause)
			continue
		}
		waiting.evictDownTo(maxUnproved - 1)
		seat := waiting.enter(socket)
		go func() {
			conn, err := e.admit(socket, func() { waiting.leave(seat) })
			waiting.leave(seat)
			if err != nil {
				discard(socket)
				e.noteRejection(socket.RemoteAddr(), err)
				return
			}
			e.book.sawCaller(conn.Peer, socket.RemoteAddr())
			avoidPacing(socket)
			accept(conn)
		}()
	}
}

func (e *Endpoint) admit(socket net.Conn, leaveLobby func()) (*Conn, error) {
	if err := socket.SetDeadline(time.Now().Add(proofTimeout)); err != nil {
		return nil, err
	}
	// After its proof the caller counts on the connection, even if the job is suspended just then, or many others call.
	return e.answer(socket, func() error {
		leaveLobby()
		return socket.SetDeadline(time.Time{})
	})
}

// lobby holds the connections that have not proved the key, oldest first.
type lobby struct {
	mu      sync.Mutex
	sockets list.List
}

func (l *lobby) enter(socket net.Conn) *list.Element {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.sockets.PushBack(socket)
}

func (l *lobby) leave(seat *list.Element) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sockets.Remove(seat)
}

func (l *lobby) size() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.sockets.Len()
}

func (l *lobby) evictDownTo(size int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.sockets.Len() > size {
		discard(l.sockets.Remove(l.sockets.Front()).(net.Conn))
	}
}

// discard closes a connection that owes nobody anything, so that a failure to close has no consequence.
func discard(socket net.Conn) { _ = socket.Close() }
