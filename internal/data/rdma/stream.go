package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/ringd/ringd/internal/data/shm"
)

// A write's immediate data returns credit: the receives that its sender has posted again, and the bytes that it has consumed.
const (
	receivesShift = 24
	// apartMark in place of the receives says that the rest counts the bytes of a plain write before, and returns no credit.
	apartMark = 0xff
	// keptReceives are left for writes that only return credit, so that two ends cannot both run out.
	keptReceives = 8
	// Receives are posted again in batches, and returned at the latest when so many are owed.
	receiveBatch, mostOwed = 16, 32
)

const (
	// longestWrite lets the receiver sum one part of a chunk while the next is on the wire.
	longestWrite = 128 << 10
	// A write with immediate data is not routed adaptively, so one of more than apartBytes goes apart from it, as in NCCL.
	apartBytes = 8 << 10
	// inPlaceBytes is where a copy costs more than waiting until the card has read the window.
	inPlaceBytes = 16 << 10
	// slackBytes follow the inbox, and repeat its start, so that no element is cut in two where it wraps.
	slackBytes = 64
	// longestGap caps what one tick adds, so that a suspended job is no fault.
	longestGap = 250 * time.Millisecond
)

// ErrEnded is the error of a stream that its owner has closed.
var ErrEnded = errors.New("the epoch has ended")

// Stream implements ring.RDMALink. Its positions count bytes since it was opened.
type Stream struct {
	qp QueuePair
	// route names both ports.
	route      string
	counters   *shm.LinkCounters
	sealed     *atomic.Uint64
	isAdaptive bool
	err        error
	// lacking says that a call has found nothing to do since Arm.
	lacking bool
	polled  [16]Completion

	window, outbox Piece
	peer           inboxAddress
	// posted has been given to the card, counted has been returned by Send, and confirmed lies in the peer's inbox.
	posted, counted, confirmed uint64
	// room and receives are the credit that is left.
	room, receives int
	// next is being put together, and has nextBytes.
	next      Write
	nextBytes int
	// The outbox holds staged bytes, which end at stagedEnd.
	staged, stagedEnd int
	// writes holds those from oldest to newest, which have not completed. inPlace of them read the window.
	writes                  [Depth]pendingWrite
	oldest, newest, inPlace uint
	// stalled is for how long tick has seen no write confirmed, and ticked is its last call. Both count only while timing.
	timing          bool
	stalled, ticked time.Duration

	inbox                       []byte
	arrived, consumed, returned uint64
	// spent receives have yet to be posted again, and owed ones to be returned.
	spent, owed int
}

// inboxAddress is where a peer may write.
type inboxAddress struct {
	Start uint64 `msgpack:"start"`
	Bytes int    `msgpack:"bytes"`
	Key   uint32 `msgpack:"key"`
}

type pendingWrite struct {
	end     uint64
	staged  int
	inPlace bool
}

func addressOf(memory []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(memory))))
}

// Send copies small buffers, and counts them at once. It counts a large one from the window only when the card has
// read it, so the caller must offer again whatever has not been counted.
func (s *Stream) Send(buffers [][]byte) (int, error) {
	n := s.offer(buffers)
	if n == 0 && s.poll() {
		n = s.offer(buffers)
	}
	return n, s.outcome(n > 0)
}

// outcome holds an error back for as long as there is progress.
func (s *Stream) outcome(moved bool) error {
	if moved {
		return nil
	}
	s.lacking = true
	return s.err
}

func (s *Stream) offer(buffers [][]byte) int {
	skip, offered, full := int(s.posted-s.counted), 0, false
	for _, buffer := range buffers {
		inPlace := len(buffer) >= inPlaceBytes && addressOf(buffer)-addressOf(s.window.Data) < uint64(len(s.window.Data))
		skipped := min(skip, len(buffer))
		offered, skip = offered+len(buffer), skip-skipped
		buffer = buffer[skipped:]
		for len(buffer) > 0 && !full {
			n := s.add(buffer, inPlace)
			buffer, full = buffer[n:], n == 0
		}
	}
	if s.nextBytes > 0 {
		s.post()
	}
	n := min(int(s.released()-s.counted), offered)
	s.counted += uint64(n)
	return n
}

// add puts the start of data in the next write, and posts that once it can take no more.
func (s *Stream) add(data []byte, inPlace bool) int {
	if s.nextBytes == 0 && (s.receives <= keptReceives || !s.mayPost() || s.sealed.Load() != 0) {
		return 0
	}
	most := min(s.room, s.peer.Bytes-int(s.posted&uint64(s.peer.Bytes-1)), longestWrite-s.nextBytes)
	if !inPlace {
		if s.staged == 0 || s.stagedEnd == len(s.outbox.Data) {
			s.stagedEnd = 0
		}
		most = min(most, len(s.outbox.Data)-max(s.staged, s.stagedEnd))
	}
	n := min(most, len(data))
	if n == 0 {
		return 0
	}
	if inPlace {
		s.next.Pieces[1] = Piece{data[:n], s.window.Key}
	} else {
		start := s.stagedEnd - len(s.next.Pieces[0].Data)
		s.stagedEnd += copy(s.outbox.Data[s.stagedEnd:], data[:n])
		s.next.Pieces[0], s.staged = Piece{s.outbox.Data[start:s.stagedEnd], s.outbox.Key}, s.staged+n
	}
	s.posted, s.room, s.nextBytes = s.posted+uint64(n), s.room-n, s.nextBytes+n
	if inPlace || n == most {
		s.post()
	}
	return n
}

func (s *Stream) mayPost() bool { return s.receives > 0 && s.newest-s.oldest < Depth && s.err == nil }

func (s *Stream) post() {
	w := &s.next
	w.To, w.RemoteKey = s.peer.Start+(s.posted-uint64(s.nextBytes))&uint64(s.peer.Bytes-1), s.peer.Key
	w.Apart = s.isAdaptive && s.nextBytes > apartBytes
	if w.Apart {
		w.Immediate = apartMark<<receivesShift | uint32(s.nextBytes)
	} else {
		w.Immediate = uint32(s.owed)<<receivesShift | uint32(s.consumed-s.returned)
		s.owed, s.returned = 0, s.consumed
	}
	inPlace := len(w.Pieces[1].Data) > 0
	if inPlace {
		s.inPlace++
	}
	s.writes[s.newest%Depth] = pendingWrite{s.posted, len(w.Pieces[0].Data), inPlace}
	s.newest, s.receives = s.newest+1, s.receives-1
	s.fail(s.qp.Write(w))
	w.Pieces, s.nextBytes = [2]Piece{}, 0
	s.counters.Sent.Store(s.posted)
}

// released is the position up to which the card needs none of the caller's memory.
func (s *Stream) released() uint64 {
	if s.inPlace == 0 {
		return s.posted
	}
	upTo := s.confirmed
	for i := s.oldest; i != s.newest && (!s.writes[i%Depth].inPlace || s.writes[i%Depth].end <= upTo); i++ {
		upTo = max(upTo, s.writes[i%Depth].end)
	}
	return upTo
}

// Unconfirmed implements ring.RDMALink.
func (s *Stream) Unconfirmed() (int, error) {
	if s.confirmed < s.counted {
		s.poll()
	}
	left := int(max(s.counted, s.confirmed) - s.confirmed)
	return left, s.outcome(left == 0)
}

// View implements ring.RDMALink.
func (s *Stream) View() ([]byte, error) {
	if s.arrived-s.consumed < slackBytes {
		s.poll()
	}
	if s.inbox == nil {
		return nil, s.err
	}
	start := int(s.consumed & uint64(len(s.inbox)-1))
	end := start + int(s.arrived-s.consumed)
	if end > len(s.inbox) {
		end = len(s.inbox) + copy(s.inbox[len(s.inbox):min(end, cap(s.inbox))], s.inbox)
	}
	return s.inbox[start:end], s.outcome(end-start >= slackBytes)
}

// Consume implements ring.RDMALink.
func (s *Stream) Consume(bytes int) {
	s.consumed += uint64(bytes)
	s.counters.Received.Store(s.consumed)
	s.returnCredit()
}

// Receive implements ring.Link.
func (s *Stream) Receive(buffers [][]byte) (n int, _ error) {
	view, err := s.View()
	for _, buffer := range buffers {
		n += copy(buffer, view[n:])
	}
	if n == 0 {
		return 0, err
	}
	s.Consume(n)
	return n, nil
}

// Empty reports whether all has been consumed that the stream has seen arrive.
func (s *Stream) Empty() bool { return s.consumed == s.arrived }

func (s *Stream) returnCredit() {
	if (s.owed >= mostOwed || int(s.consumed-s.returned) >= len(s.inbox)/4) && s.mayPost() {
		s.post()
	}
}

// poll takes all completions, and reports whether there were any.
func (s *Stream) poll() (found bool) {
	for n := len(s.polled); n == len(s.polled) && s.err == nil; {
		var err error
		n, err = s.qp.Poll(s.polled[:])
		for _, c := range s.polled[:n] {
			found = true
			if c.Arrived {
				s.arrive(c)
			} else {
				s.complete()
			}
		}
		s.fail(err)
	}
	if s.spent >= receiveBatch && s.err == nil {
		s.fail(s.qp.Receive(s.spent))
		s.spent, s.owed = 0, s.owed+s.spent
	}
	if found {
		s.returnCredit()
	}
	return found
}

func (s *Stream) arrive(c Completion) {
	if c.Immediate>>receivesShift == apartMark {
		c.Bytes, c.Immediate = c.Immediate&(1<<receivesShift-1), 0
	}
	arrived := s.arrived + uint64(c.Bytes)
	room, receives := s.room+int(c.Immediate&(1<<receivesShift-1)), s.receives+int(c.Immediate>>receivesShift)
	if arrived-s.returned > uint64(len(s.inbox)) || room > s.peer.Bytes || receives > Depth {
		s.fail(errors.New("the other end does not keep to its credit"))
	} else if s.err == nil {
		s.arrived, s.room, s.receives, s.spent = arrived, room, receives, s.spent+1
	}
}

func (s *Stream) complete() {
	w := s.writes[s.oldest%Depth]
	s.oldest, s.staged = s.oldest+1, s.staged-w.staged
	if w.inPlace {
		s.inPlace--
	}
	s.Confirm(w.end)
}

// Confirm takes word that the peer has all bytes up to a position.
func (s *Stream) Confirm(position uint64) {
	if position > s.confirmed && position <= s.posted {
		s.confirmed, s.timing = position, false
		s.counters.Confirmed.Store(position)
	}
}

// Arrived is the position that the peer may Confirm.
func (s *Stream) Arrived() uint64 { return s.arrived }

// InFlight reports whether any byte has yet to be confirmed.
func (s *Stream) InFlight() bool { return s.confirmed < s.posted }

// tick fails a stream whose writes go unanswered for a limit. The peer's card answers for a process that is slow or
// stopped. It must follow a poll.
func (s *Stream) tick(now, limit time.Duration) {
	if !s.timing {
		s.timing, s.stalled, s.ticked = s.InFlight(), 0, now
		return
	}
	s.stalled, s.ticked = s.stalled+min(now-s.ticked, longestGap), now
	if s.stalled >= limit {
		s.fail(fmt.Errorf("no answer for %v", limit))
	}
}

func (s *Stream) fail(err error) {
	if err != nil {
		s.err = cmp.Or(s.err, fmt.Errorf("RDMA from %s: %w", s.route, err))
	}
}
