package comm

import (
	"time"

	"github.com/ringd/ringd/client/internal/engine"
)

// Request follows a call that the engine runs, or a task. The zero Request has succeeded.
type Request struct {
	plain engine.Request
	task  *task
}

// task is work on a goroutine of its own, which sets the other fields and then closes done.
type task struct {
	done         chan struct{}
	err          error
	contributors []int
}

// Failed returns a request that has already ended.
func Failed(err error) Request { return Request{plain: engine.Failed(err)} }

// Go runs a function that blocks, and returns its request.
func Go(work func() error) Request {
	t := &task{done: make(chan struct{})}
	go func() {
		t.err = work()
		close(t.done)
	}()
	return Request{task: t}
}

// Wait returns when the call has ended or the limit has passed, and reports which.
func (r Request) Wait(limit time.Duration) (ended bool, err error) {
	if r.task != nil {
		return r.task.wait(limit)
	}
	return r.plain.Wait(limit)
}

// Contributors is known for an asynchronous collective of an elastic group that has succeeded, and nil otherwise.
func (r Request) Contributors() []int {
	if r.task == nil || !r.task.ended() || r.task.err != nil {
		return nil
	}
	return r.task.contributors
}

func (t *task) ended() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

func (t *task) wait(limit time.Duration) (bool, error) {
	if !t.ended() {
		select {
		case <-t.done:
		case <-time.After(limit):
			return false, nil
		}
	}
	return true, t.err
}
