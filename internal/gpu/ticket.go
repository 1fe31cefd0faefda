//go:build cuda

package gpu

import (
	"context"
	"fmt"
	"slices"
	"time"

	"gorgonia.org/cu"
)

// Ticket stands for all work queued on a Device before it. Tickets are reached in order and need
// no release; one may be polled any number of times, or never. Zero is always reached.
type Ticket uint64

// A mark is the part of a ticket that lies on one stream.
type mark struct {
	ticket Ticket
	event  cu.Event
}

// maxEvents bounds the unreached tickets of a Device.
const maxEvents = 1 << 16

// Mark returns a ticket for all loads, stores, copies and folds queued so far.
func (d *Device) Mark() (ticket Ticket, err error) {
	err = d.do("mark its progress", func() error {
		if len(d.spareEvents) < streamCount {
			if err := d.retire(d.issued); err != nil {
				return err
			}
		}
		d.issued++
		ticket = d.issued
		for i, stream := range d.streams {
			if !d.unmarked[i] {
				continue
			}
			event, err := d.record(stream)
			if err != nil {
				return err
			}
			d.marks = append(d.marks, mark{ticket, event})
			d.unmarked[i] = false
		}
		return nil
	})
	return ticket, err
}

// Reached reports whether the ticket's work has finished. A fault in the context shows up here,
// even if one of the trainer's own kernels caused it.
func (d *Device) Reached(ticket Ticket) (reached bool, err error) {
	err = d.do("finish its work", func() error {
		if ticket > d.issued {
			return fmt.Errorf("ticket %d was not issued here", ticket)
		}
		err := d.retire(ticket)
		reached = len(d.marks) == 0 || d.marks[0].ticket > ticket
		return err
	})
	return reached && err == nil, err
}

// Drain waits until all work queued so far has finished, the GPU fails, or ctx ends. It sleeps
// between polls, so it is for set-up, tear-down and faults.
func (d *Device) Drain(ctx context.Context) error {
	ticket, err := d.Mark()
	if err != nil {
		return err
	}
	for pause := 10 * time.Microsecond; ; pause = min(2*pause, time.Millisecond) {
		if reached, err := d.Reached(ticket); reached || err != nil {
			return err
		}
		if ctx.Err() != nil {
			return failure(d.info, "finish its work", context.Cause(ctx))
		}
		time.Sleep(pause)
	}
}

// queueOn returns a side stream to put work on.
func (d *Device) queueOn(stream int) cu.Stream {
	d.unmarked[stream] = true
	return d.streams[stream]
}

// retire drops the marks up to limit that have passed, and stops at the first that has not.
func (d *Device) retire(limit Ticket) (err error) {
	count := 0
	for ; count < len(d.marks) && d.marks[count].ticket <= limit; count++ {
		var passed bool
		passed, err = eventPassed(d.marks[count].event)
		if !passed {
			break
		}
		d.recycle(d.marks[count].event)
	}
	d.marks = slices.Delete(d.marks, 0, count)
	return err
}

// record takes an event from the pool and puts it at the end of stream.
func (d *Device) record(stream cu.Stream) (cu.Event, error) {
	if len(d.spareEvents) == 0 {
		if len(d.events) == maxEvents {
			return cu.Event{}, fmt.Errorf("%d chunks are waiting for the GPU. Let some finish first", maxEvents)
		}
		event, err := cu.MakeEvent(cu.DisableTiming)
		if err != nil {
			return event, err
		}
		d.events = append(d.events, event)
		d.recycle(event)
	}
	last := len(d.spareEvents) - 1
	event := d.spareEvents[last]
	if err := event.Record(stream); err != nil {
		return event, err
	}
	d.spareEvents = d.spareEvents[:last]
	return event, nil
}

func (d *Device) recycle(event cu.Event) { d.spareEvents = append(d.spareEvents, event) }
