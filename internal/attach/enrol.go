package attach

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/ringd/ringd/internal/wire"
)

// These serve a wrapper whose daemon says when to run which rank. If a request cannot be sent, Orders is about to close.

// Enrol offers the task for ranks. It fills in the Join.
func (h *Held) Enrol(terms wire.Enrol) {
	terms.Join = h.join
	// The name keeps tasks that were given different flags from forming a job.
	terms.Join.Job += fmt.Sprintf("/spares/%d/%d/%t", terms.Spares, terms.MaxRestarts, terms.Checkpoints)
	terms.Join.Needs = nil
	_ = h.conn.Send(wire.Request{Enrol: &terms}, SendWithin)
}

// Orders is closed when the daemon has died.
func (h *Held) Orders() <-chan *wire.Order { return h.orders }

func (h *Held) passOrder(reply *wire.Reply) {
	order := reply.Order
	if reply.Refusal != "" {
		order = &wire.Order{End: &wire.End{Code: 1, Cause: reply.Refusal}}
	}
	if order != nil {
		select {
		case h.orders <- order:
		case <-h.leaving:
		}
	}
}

// Ended reports the end of the rank that the daemon has ordered.
func (h *Held) Ended(exit wire.Exit) {
	_ = h.conn.Send(wire.Request{Exited: &exit}, SendWithin)
}

// Tell reports the state of the task.
func (h *Held) Tell(state wire.TaskState) {
	_ = h.conn.Send(wire.Request{Task: &state}, SendWithin)
}

// Loaded lists the files of the rank's program, for the spares to read.
func (h *Held) Loaded(paths []string) {
	_ = h.conn.Send(wire.Request{Loaded: paths}, SendWithin)
}

// Withdraw says that the wrapper starts no further rank.
func (h *Held) Withdraw() {
	_ = h.conn.Send(wire.Request{Withdraw: true}, SendWithin)
}

// Kill ends a daemon that is frozen.
func (h *Held) Kill() error {
	if h.conn.Pid <= 0 {
		return errors.New("it is in another pid namespace")
	}
	if err := syscall.Kill(h.conn.Pid, syscall.SIGKILL); !errors.Is(err, syscall.ESRCH) {
		return err
	}
	return nil
}
