package server

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/process"
)

const (
	// spareDescriptors let a daemon that has run out reach the other nodes, to say so.
	spareDescriptors = 4
	// fullTicks tells a table of descriptors that stays full from one that strangers fill for an instant.
	fullTicks = 3
	spareFor  = 2 * time.Second
)

// descriptors notices that the daemon can open no more. Whatever accepts or dials would try for ever, in silence.
type descriptors struct {
	spare []int
	full  int
	// releasedAt is when the spare ones were last given up.
	releasedAt time.Duration
}

// tick returns the shortage once it has lasted.
func (d *descriptors) tick(now time.Duration) *process.Shortage {
	fd, shortage := process.SpareDescriptor()
	if shortage == nil {
		d.full = 0
		if fd >= 0 && len(d.spare) < spareDescriptors && (d.releasedAt == 0 || now-d.releasedAt > spareFor) {
			d.spare = append(d.spare, fd)
		} else {
			_ = unix.Close(fd) // Linux frees the descriptor whatever it returns
		}
		return nil
	}
	d.full++
	if d.full < fullTicks {
		return nil
	}
	d.release()
	d.releasedAt = now
	return shortage
}

func (d *descriptors) release() {
	for _, fd := range d.spare {
		_ = unix.Close(fd) // Linux frees the descriptor whatever it returns
	}
	d.spare = nil
}

func (s *Server) ranOut(shortage error) string {
	return fmt.Sprintf("the daemon on %s %v", s.local.Host, shortage)
}

// cannot words an error of the daemon's, and names the limit if that is the cause.
func (s *Server) cannot(what string, err error) string {
	if shortage := process.ShortageOf(err); shortage != nil {
		return s.ranOut(shortage) + ", and so cannot " + what
	}
	return fmt.Sprintf("the daemon on %s cannot %s: %v", s.local.Host, what, err)
}
