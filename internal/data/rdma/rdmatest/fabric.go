// Package rdmatest is a fabric in memory, for tests that run on one goroutine. It is as late as a real one may be: a
// write reads its memory only as it arrives, and completes later still. It fails the test on any misuse.
package rdmatest

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/wire"
)

// ErrRetries is the error of a write that nobody has answered.
var ErrRetries = errors.New("transport retry counter exceeded")

// Fabric joins all devices that it opens.
type Fabric struct {
	testing.TB
	// Random decides how late things are. Without it, a write arrives and completes at once.
	Random *rand.Rand
	// Dead holds the devices to and from which writes fail. Those of a Silent one get no answer at all.
	Dead, Silent map[string]bool
	// LosesAnswers keeps writes from completing, although they arrive.
	LosesAnswers bool
	// Refuse, if set, may fail a registration.
	Refuse func(device string, bytes int) error
	// Written counts each device's bytes, and InPlace those that came from a second piece. Apart counts those of plain writes.
	Written        map[string]int
	InPlace, Apart int
	// Unresolved is how many more tries to connect time out. Paths has those of the others.
	Unresolved int
	Paths      []rdma.Path
	// Copying is the time that large copies have taken, which on a real fabric is the card's.
	Copying time.Duration

	pairs   []*queuePair
	regions []*region
}

// New returns a fabric that must be left with nothing open.
func New(t testing.TB, random *rand.Rand) *Fabric {
	f := &Fabric{TB: t, Random: random, Dead: map[string]bool{}, Silent: map[string]bool{}, Written: map[string]int{}}
	t.Cleanup(func() {
		if left := f.Regions(); left > 0 {
			t.Errorf("%d regions are still registered", left)
		}
	})
	return f
}

// Regions counts those that are registered.
func (f *Fabric) Regions() int {
	return len(slices.DeleteFunc(slices.Clone(f.regions), func(r *region) bool { return r.device == nil }))
}

// Port is the first of a device.
func Port(device, subnet string) wire.Port {
	return wire.Port{Device: device, Number: 1, Gigabits: 100, Subnet: subnet}
}

type device struct {
	*Fabric
	name  string
	event int
}

type region struct {
	device     *device
	memory     []byte
	peerWrites bool
}

// Open is for rdma.Config.
func (f *Fabric) Open(name string) (rdma.Device, error) {
	event, err := unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	return &device{f, name, event}, err
}

func (d *device) Fd() int { return d.event }
func (d *device) Drain()  { _, _ = unix.Read(d.event, make([]byte, 8)) } // it may be empty
func (d *device) Close()  { _ = unix.Close(d.event) }

func (d *device) Register(memory []byte, peerWrites bool) (rdma.Region, error) {
	if d.Refuse != nil {
		if err := d.Refuse(d.name, len(memory)); err != nil {
			return rdma.Region{}, err
		}
	}
	r, key := &region{d, memory, peerWrites}, uint32(len(d.regions))
	d.regions = append(d.regions, r)
	return rdma.Region{LocalKey: key, RemoteKey: key, Close: func() { *r = region{} }}, nil
}

// locate returns registered memory, as the card would find it.
func (d *device) locate(key uint32, address uint64, bytes int, write bool) []byte {
	r := d.regions[key]
	offset := address - uint64(uintptr(unsafe.Pointer(unsafe.SliceData(r.memory))))
	if r.device != d || (write && !r.peerWrites) || offset > uint64(len(r.memory)) || int(offset)+bytes > len(r.memory) {
		d.Fatalf("%s has no access to %d bytes at %d of region %d", d.name, bytes, offset, key)
	}
	return r.memory[offset:][:bytes]
}

type queuePair struct {
	*device
	number uint32
	peer   *queuePair
	// unsent writes have not arrived, and unanswered ones have not completed. outstanding counts them until they are polled.
	unsent                            []rdma.Write
	unanswered, outstanding, receives int
	completions                       []rdma.Completion
	armed, closed                     bool
	err                               error
}

func (d *device) NewQueuePair(wire.Port) (rdma.QueuePair, error) {
	q := &queuePair{device: d, number: uint32(len(d.pairs))}
	d.pairs = append(d.pairs, q)
	return q, nil
}

func (q *queuePair) Address() rdma.Address { return rdma.Address{Number: q.number} }
func (q *queuePair) Arm()                  { q.armed = true }
func (q *queuePair) Close()                { q.closed, q.unsent, q.unanswered = true, nil, 0 }

func (q *queuePair) Connect(path rdma.Path) error {
	if q.Unresolved > 0 {
		q.Unresolved--
		return unix.ETIMEDOUT
	}
	q.peer, q.Paths = q.pairs[path.Number], append(q.Paths, path)
	return nil
}

func (q *queuePair) Receive(count int) error {
	q.receives += count
	if q.receives > rdma.Depth || q.closed {
		q.Fatalf("%d receives are posted; closed: %v", q.receives, q.closed)
	}
	return nil
}

func (q *queuePair) Write(w *rdma.Write) error {
	q.outstanding++
	if q.outstanding > rdma.Depth || q.closed {
		q.Fatalf("%d writes are posted; closed: %v", q.outstanding, q.closed)
	}
	if q.Random == nil && !q.peer.closed {
		q.deliver(w)
		q.answer()
	} else {
		q.unsent = append(q.unsent, *w)
	}
	return nil
}

func (q *queuePair) deliver(w *rdma.Write) {
	if q.peer.peer != q || q.peer.receives == 0 {
		q.Fatal("the other end is not ready for a write")
	}
	bytes := len(w.Pieces[0].Data) + len(w.Pieces[1].Data)
	to := q.peer.locate(w.RemoteKey, w.To, bytes, true)
	var started time.Time
	if bytes > 4096 {
		started = time.Now()
		q.Written[q.name] += bytes
	}
	for _, piece := range w.Pieces {
		if len(piece.Data) > 0 {
			to = to[copy(to, q.locate(piece.Key, uint64(uintptr(unsafe.Pointer(&piece.Data[0]))), len(piece.Data), false)):]
		}
	}
	if bytes > 4096 {
		q.Copying += time.Since(started)
	}
	q.peer.receives, q.unanswered, q.InPlace = q.peer.receives-1, q.unanswered+1, q.InPlace+len(w.Pieces[1].Data)
	if w.Apart {
		q.Apart, bytes = q.Apart+bytes, 0
	}
	q.peer.complete(rdma.Completion{Arrived: true, Bytes: uint32(bytes), Immediate: w.Immediate})
}

func (q *queuePair) answer() {
	q.unanswered--
	q.complete(rdma.Completion{})
}

func (q *queuePair) complete(c rdma.Completion) {
	q.completions = append(q.completions, c)
	q.wake()
}

func (q *queuePair) wake() {
	if q.armed {
		q.armed = false
		_, _ = unix.Write(q.event, []byte{1, 0, 0, 0, 0, 0, 0, 0}) // the counter has room
	}
}

func (q *queuePair) Poll(found []rdma.Completion) (int, error) {
	if q.closed {
		q.Fatal("a queue pair is polled after its end")
	}
	n := copy(found, q.completions)
	for _, c := range found[:n] {
		if !c.Arrived {
			q.outstanding--
		}
	}
	q.completions = q.completions[:copy(q.completions, q.completions[n:])]
	if n < len(found) {
		return n, q.err
	}
	return n, nil
}

// Step lets some time pass on one queue pair, and reports whether any had something to do.
func (f *Fabric) Step() bool {
	busy := slices.DeleteFunc(slices.Clone(f.pairs), func(q *queuePair) bool { return !q.maySend() && !q.mayAnswer() })
	if len(busy) == 0 {
		return false
	}
	q := busy[f.Random.IntN(len(busy))]
	sends := q.maySend() && (!q.mayAnswer() || f.Random.IntN(2) == 0)
	for range 1 << f.Random.IntN(8) {
		switch {
		case !sends && q.mayAnswer():
			q.answer()
		case !sends || !q.maySend():
		case f.Dead[q.name] || f.Dead[q.peer.name] || q.peer.closed || q.peer.err != nil:
			q.err = ErrRetries
			q.wake()
		default:
			q.deliver(&q.unsent[0])
			q.unsent = q.unsent[1:]
		}
	}
	return true
}

// maySend lets a write fail only after those before it have completed.
func (q *queuePair) maySend() bool {
	return len(q.unsent) > 0 && q.err == nil && !q.Silent[q.name] && !q.Silent[q.peer.name] && (q.unanswered == 0 || !q.peer.closed)
}

func (q *queuePair) mayAnswer() bool { return q.unanswered > 0 && q.err == nil && !q.LosesAnswers }
