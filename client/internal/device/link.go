//go:build cuda

package device

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/kernels"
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

// stagingBytes is the GPU memory that the peer path takes per group. It makes blocks of 16 MiB of float32.
var stagingBytes = 64 << 20

// handle locates a staging buffer for another process.
type handle struct {
	gpu.Handle
	Bytes int64
}

// link is a rank's place in its node's ring: it owns one staging buffer, and maps its predecessor's. Setting
// it up blocks in the driver, so a goroutine does that.
type link struct {
	*engine.Member
	port   *port
	cancel context.CancelFunc

	// What follows belongs to the goroutine until done is closed.
	done          chan struct{}
	own, previous buffer.Buffer
	objection     string
	// blocks counts those that the ring has taken in this epoch.
	blocks int
}

func openLink(m *engine.Member, port *port) *link {
	ctx, cancel := context.WithCancel(context.Background())
	l := &link{Member: m, port: port, cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(l.done)
		l.objection = l.poll(ctx, offered, l.offer(ctx))
		if l.objection == "" {
			l.objection = l.poll(ctx, voted, l.probe(ctx))
		}
		if l.objection != "" {
			l.release(ctx)
		}
	}()
	return l
}

func (l *link) refused() bool { return isClosed(l.done) && l.objection != "" }

// poll publishes how a stage went here, and returns the objection of any local rank.
func (l *link) poll(ctx context.Context, stage uint64, err error) string {
	if err != nil {
		l.Self.GPU.Objection.Set(err.Error())
	}
	l.Self.GPU.Stage.Store(stage)
	for local, rank := range l.Window.Ranks {
		if !await(ctx, func() bool { return rank.GPU.Stage.Load() >= stage }) {
			l.Self.GPU.Objection.Set("it left the group")
			return "the group was closed"
		}
		if objection := rank.GPU.Objection.String(); objection != "" {
			return l.Layout.Who(l.RankOf(local)) + ": " + wire.Printable(objection)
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
func (l *link) scratch(bytes int) []byte { return l.Window.Slot(l.Local, 0, bytes) }

func probeWord(local, index int) uint32 { return uint32(local*probeBytes+index+1) * 0x9e3779b1 }

func (l *link) offer(ctx context.Context) error {
	if err := l.port.gpu.LoadKernels(); err != nil {
		return err
	}
	staging, err := l.port.gpu.Alloc(stagingBytes)
	if err != nil {
		return err
	}
	l.own = buffer.On(l.port, uintptr(staging), stagingBytes)
	exported, err := l.port.gpu.Export(staging)
	if err != nil {
		return err
	}
	encoded, _ := binary.Append(nil, binary.NativeEndian, handle{exported, int64(stagingBytes)}) // its size is fixed
	l.Self.GPU.Handle.Set(string(encoded))
	words := l.scratch(probeBytes)
	for i := 0; i < probeBytes; i += 4 {
		binary.NativeEndian.PutUint32(words[i:], probeWord(l.Local, i))
	}
	l.own.Store(0, words)
	return l.port.drain(ctx)
}

// probe reads the predecessor's buffer in both ways that the ring does: with a kernel and with a copy.
func (l *link) probe(ctx context.Context) error {
	before := l.Neighbour(-1)
	var theirs handle
	if _, err := binary.Decode([]byte(l.Window.Ranks[before].GPU.Handle.String()), binary.NativeEndian, &theirs); err != nil || theirs.Bytes != int64(stagingBytes) {
		return errors.New("the rank before it offers another kind of staging buffer. Run one version of ringd on all ranks")
	}
	imported, err := l.port.gpu.Import(theirs.Handle)
	if err != nil {
		return err
	}
	l.previous = buffer.On(l.port, uintptr(imported), stagingBytes)
	sum := kernels.Step{A: kernel.Int32, B: kernel.Int32, Out: kernel.Int32, Op: kernel.Sum}
	l.port.fold(sum, l.own.Slice(probeBytes, probeBytes), l.previous, l.own)
	l.port.copy(l.own.Slice(2*probeBytes, probeBytes), l.previous)
	if err := l.port.drain(ctx); err != nil {
		return err
	}
	seen := l.scratch(2 * probeBytes)
	l.own.Load(seen, probeBytes)
	if err := l.port.drain(ctx); err != nil {
		return err
	}
	for i := 0; i < probeBytes; i += 4 {
		theirs := probeWord(before, i)
		if binary.NativeEndian.Uint32(seen[i:]) != theirs+probeWord(l.Local, i) || binary.NativeEndian.Uint32(seen[probeBytes+i:]) != theirs {
			return fmt.Errorf("%s read wrong data from another GPU in the probe. Check the PCIe ACS and IOMMU settings", &l.Self.GPU.Name)
		}
	}
	return nil
}

// release unmaps the predecessor's buffer, and frees this rank's once the successor has done the same. If ctx
// ends first, it can be called again.
func (l *link) release(ctx context.Context) {
	after := l.Neighbour(1)
	// Errors here repeat one that a call has had, or will have.
	if l.previous.OnDevice() {
		if err := l.port.drain(ctx); err != nil && errors.Is(err, ctx.Err()) {
			return
		}
		_ = l.port.gpu.Release(pointer(l.previous))
		l.previous = buffer.Buffer{}
	}
	l.Self.GPU.Stage.Store(unmapped)
	if l.own.OnDevice() && await(ctx, func() bool { return l.doneWithOurs(after, &l.Window.Ranks[after].GPU) }) {
		_ = l.port.gpu.Free(pointer(l.own))
		l.own = buffer.Buffer{}
	}
}

func (l *link) doneWithOurs(local int, gpu *shm.GPU) bool {
	return gpu.Stage.Load() == unmapped || slices.Contains(l.View().Left, l.RankOf(local))
}

// close leaves to the GPU's own Close whatever cannot be released in good order.
func (l *link) close() {
	l.cancel()
	<-l.done
	ctx, cancel := context.WithTimeout(context.Background(), unmapWithin)
	defer cancel()
	l.release(ctx)
}
