package engine

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// The values of shm.GPU.Stage.
const (
	// offered: the handle is published, and the staging buffer holds the probe.
	offered = iota + 1
	// voted: the rank has probed its predecessor's buffer, and any objection is published.
	voted
	// unmapped: it will never touch that buffer again.
	unmapped
)

const (
	probeBytes = 64 << 10
	// unmapWithin is how long a staging buffer is kept for a successor that neither unmaps it nor leaves.
	unmapWithin = time.Minute
)

// peerLink is a rank's place in its node's ring: it owns one staging buffer, and maps its predecessor's. Setting
// it up blocks in the driver, so a goroutine does that.
type peerLink struct {
	engine *Engine
	port   Port
	cancel context.CancelFunc

	// What follows belongs to the goroutine until done is closed.
	done          chan struct{}
	own, previous []byte
	objection     string
}

func (e *Engine) openLink(port Port) *peerLink {
	ctx, cancel := context.WithCancel(context.Background())
	l := &peerLink{engine: e, port: port, cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(l.done)
		if l.objection = l.poll(ctx, offered, l.offer(ctx)); l.objection == "" {
			l.objection = l.poll(ctx, voted, l.probe(ctx))
		}
		if l.objection != "" {
			l.release(ctx)
		}
	}()
	return l
}

func (l *peerLink) settled() bool {
	select {
	case <-l.done:
		return true
	default:
		return false
	}
}

func (l *peerLink) refused() bool { return l.settled() && l.objection != "" }

// poll publishes how a stage went here, and returns the objection of any local rank.
func (l *peerLink) poll(ctx context.Context, stage uint64, err error) string {
	e := l.engine
	if err != nil {
		e.self.GPU.Objection.Set(err.Error())
	}
	e.self.GPU.Stage.Store(stage)
	for local, rank := range e.window.Ranks {
		if !await(ctx, func() bool { return rank.GPU.Stage.Load() >= stage }) {
			e.self.GPU.Objection.Set("it left the group")
			return "the group was closed"
		}
		if objection := rank.GPU.Objection.String(); objection != "" {
			return e.layout.Who(e.topology.Ranks[e.topology.Self][local]) + ": " + wire.Printable(objection)
		}
	}
	return ""
}

func await(ctx context.Context, happened func() bool) bool {
	for pause := 50 * time.Microsecond; !happened(); pause = min(2*pause, 10*time.Millisecond) {
		if ctx.Err() != nil {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

// scratch is pinned, and idle: every local rank has finished the calls before this one.
func (l *peerLink) scratch(bytes int) []byte { return l.engine.window.Slot(l.engine.local, 0, bytes) }

func probeWord(local, index int) uint32 { return uint32(local*probeBytes+index+1) * 0x9e3779b1 }

func (l *peerLink) offer(ctx context.Context) (err error) {
	var handle string
	if l.own, handle, err = l.port.Share(); err != nil {
		return err
	}
	l.engine.self.GPU.Handle.Set(handle)
	words := l.scratch(probeBytes)
	for i := 0; i < probeBytes; i += 4 {
		binary.NativeEndian.PutUint32(words[i:], probeWord(l.engine.local, i))
	}
	l.port.Store(l.own, words)
	return l.port.Drain(ctx)
}

// probe reads the predecessor's buffer in both ways that the ring does: with a kernel and with a copy.
func (l *peerLink) probe(ctx context.Context) (err error) {
	e, before := l.engine, l.engine.neighbour(-1)
	if l.previous, err = l.port.Import(e.window.Ranks[before].GPU.Handle.String()); err != nil {
		return err
	}
	answers, seen := l.own[probeBytes:3*probeBytes], l.scratch(2*probeBytes)
	l.port.Fold(kernel.Fold{In: kernel.Int32, Out: kernel.Int32, Op: kernel.Sum}, kernel.Int32, answers[:probeBytes], l.previous, l.own)
	l.port.Copy(answers[probeBytes:], l.previous)
	if err := l.port.Drain(ctx); err != nil {
		return err
	}
	l.port.Load(seen, answers)
	if err := l.port.Drain(ctx); err != nil {
		return err
	}
	for i := 0; i < probeBytes; i += 4 {
		theirs := probeWord(before, i)
		if binary.NativeEndian.Uint32(seen[i:]) != theirs+probeWord(e.local, i) || binary.NativeEndian.Uint32(seen[probeBytes+i:]) != theirs {
			return fmt.Errorf("%s read wrong data from another GPU in the probe. Check the PCIe ACS and IOMMU settings", &e.self.GPU.Name)
		}
	}
	return nil
}

// release unmaps the predecessor's buffer, and frees this rank's once the successor has done the same. If ctx
// ends first, it can be called again.
func (l *peerLink) release(ctx context.Context) {
	e, after := l.engine, l.engine.neighbour(1)
	// Errors here repeat one that a call has had, or will have.
	if l.previous != nil {
		if err := l.port.Drain(ctx); err != nil && errors.Is(err, ctx.Err()) {
			return
		}
		_ = l.port.Release(l.previous)
		l.previous = nil
	}
	e.self.GPU.Stage.Store(unmapped)
	if l.own != nil && await(ctx, func() bool { return l.doneWithOurs(after, &e.window.Ranks[after].GPU) }) {
		_ = l.port.Free(l.own)
		l.own = nil
	}
}

func (l *peerLink) doneWithOurs(local int, gpu *shm.GPU) bool {
	e := l.engine
	return gpu.Stage.Load() == unmapped || slices.Contains(e.View().Left, e.topology.Ranks[e.topology.Self][local])
}

// close leaves to the port's own Close whatever cannot be released in good order.
func (l *peerLink) close() {
	if l == nil {
		return
	}
	l.cancel()
	<-l.done
	ctx, cancel := context.WithTimeout(context.Background(), unmapWithin)
	defer cancel()
	l.release(ctx)
}
