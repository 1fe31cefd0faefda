package tracing

import (
	"context"
	"errors"
	"time"

	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// visitEvery is also how much of the timeline's end is lost if the daemons are killed.
	visitEvery = 20 * time.Millisecond
	// The clocks are compared some times in a row, at most once in alignEvery.
	alignEvery, alignments = time.Second, 8
	// A batch is offered every offerEvery, for deliverWithin, since the writer may not have the epoch yet.
	offerEvery, deliverWithin = 100 * time.Millisecond, 2 * time.Second
	// quietFor is how long the writing node waits for others that have gone quiet, once its own ranks are gone.
	quietFor = time.Second
)

// sender is the goroutine that takes one trace's spans to its timeline.
type sender struct {
	*Traces
	*trace
	gap     clockGap
	aligned time.Duration
}

// run delivers spans as they come. A batch that cannot be delivered is lost.
func (s *sender) run() {
	for hasWarned := false; ; {
		isLast := false
		select {
		case <-time.After(visitEvery):
		case <-s.closed:
			isLast = true
		}
		s.mu.Lock()
		for _, t := range s.taps {
			if s.waiting < maxWaiting {
				s.take(t)
			}
		}
		isLast = isLast && !s.isOpen
		s.mu.Unlock()
		if err := s.flush(isLast); err != nil && !hasWarned {
			hasWarned = true
			s.log.Warn("the trace will lack some of this node's calls", "error", err)
		}
		if isLast && s.finish() {
			return
		}
	}
}

// finish waits for the other nodes' last batches. It returns false if the launch has had groups again meanwhile.
func (s *sender) finish() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.heardAt = time.Now()
	for !s.isOpen && len(s.awaited) > 0 && time.Since(s.heardAt) < quietFor {
		s.mu.Unlock()
		time.Sleep(3 * time.Millisecond)
		s.mu.Lock()
	}
	s.isRunning = s.isOpen || len(s.closed) > 0
	return !s.isRunning
}

func (s *sender) flush(isLast bool) error {
	for more := true; more; {
		batch := &Batch{Launch: s.launch}
		s.mu.Lock()
		more = s.fill(batch)
		writer := s.writer
		s.mu.Unlock()
		batch.Last = isLast && !more
		if batch.isEmpty() {
			return nil
		}
		if writer.Boot == s.self.Boot {
			s.Receive(writer, batch)
		} else if err := s.deliver(writer, batch); err != nil {
			return err
		}
	}
	return nil
}

func (s *sender) deliver(writer wire.Node, batch *Batch) error {
	if s.aligned == 0 || shm.NodeClock()-s.aligned >= alignEvery {
		for range alignments {
			asked := shm.NodeClock()
			theirs, err := s.offer(writer, &Batch{Launch: s.launch})
			if err != nil {
				return err
			}
			s.gap.observe(asked, theirs, shm.NodeClock())
		}
		s.aligned = shm.NodeClock()
	}
	batch.Offset = s.gap.offset
	_, err := s.offer(writer, batch)
	return err
}

// offer returns the writer's clock.
func (s *sender) offer(writer wire.Node, batch *Batch) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(context.Background(), deliverWithin)
	defer cancel()
	for ; ctx.Err() == nil; time.Sleep(offerEvery) {
		if clock, err := s.send(ctx, writer, batch); err != nil || clock != 0 {
			return clock, err
		}
	}
	return 0, errors.New(writer.Host + " writes no trace of this launch; give all ranks the same --trace")
}
