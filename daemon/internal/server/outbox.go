package server

import (
	"os"
	"sync"
	"sync/atomic"

	"github.com/ringd/ringd/internal/wire"
)

// maxQueued bounds the log lines and relays that a client which does not read can cost.
const maxQueued = 64

// outbox queues replies, so that a frozen client holds up nobody.
type outbox struct {
	conn *wire.Conn
	// unsent counts the files in all outboxes.
	unsent *atomic.Int64

	mu      sync.Mutex
	queue   []outgoing
	writing bool
}

type outgoing struct {
	reply wire.Reply
	files []*os.File
}

// push takes over the files.
func (o *outbox) push(reply wire.Reply, files ...*os.File) {
	reply.Version = wire.Version
	o.mu.Lock()
	defer o.mu.Unlock()
	last := len(o.queue) - 1
	switch {
	case (reply.Log != "" || reply.Relay != nil) && len(o.queue) >= maxQueued:
	case reply.View != nil && last >= 0 && o.queue[last].reply.View != nil && o.queue[last].reply.Seat == reply.Seat:
		o.queue[last].reply = reply
	default:
		o.queue = append(o.queue, outgoing{reply, files})
		o.unsent.Add(int64(len(files)))
	}
	if !o.writing {
		o.writing = true
		go o.write()
	}
}

func (o *outbox) isWriting() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.writing
}

func (o *outbox) write() {
	for {
		o.mu.Lock()
		if len(o.queue) == 0 {
			o.writing = false
			o.mu.Unlock()
			return
		}
		next := o.queue[0]
		o.queue = o.queue[1:]
		o.mu.Unlock()
		if o.conn.Send(next.reply, 0, next.files...) != nil {
			o.conn.StopReading()
		}
		wire.CloseFiles(next.files)
		o.unsent.Add(-int64(len(next.files)))
	}
}
