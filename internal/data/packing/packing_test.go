package packing

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/data/kernel"
)

// socket moves a random number of bytes at a time.
type socket struct {
	bytes.Buffer
	random        *rand.Rand
	limit         float64
	carried, lent int
	isClosed      bool
}

func (s *socket) budget() int { return s.random.IntN(1 << s.random.IntN(20)) }

func (s *socket) Send(parts [][]byte) (sent int, _ error) {
	budget := s.budget()
	for _, part := range parts {
		n, _ := s.Write(part[:min(len(part), budget-sent)])
		sent += n
	}
	s.carried += sent
	return sent, nil
}

func (s *socket) Lend(header, data []byte) (int, error) {
	sent, err := s.Send([][]byte{header, data})
	s.lent += sent
	return sent, err
}

func (s *socket) Receive(parts [][]byte) (received int, _ error) {
	budget := s.budget()
	if s.isClosed {
		budget++
	}
	for _, part := range parts {
		n, _ := s.Read(part[:min(len(part), budget-received)])
		received += n
	}
	if received == 0 && s.isClosed {
		return 0, io.EOF
	}
	return received, nil
}

func (s *socket) Limit() float64 { return s.limit }
func (s *socket) HasCore() bool  { return false }

// slowest is a link's speed at which packing pays on any machine, under any load.
const slowest = 1e-3

func gradients(random *rand.Rand, count int) (data []byte) {
	for range count {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits(float32(random.NormFloat64())))
	}
	return data
}

type message struct {
	header, data []byte
	dtype        kernel.DType
	lends        bool
}

// pass sends some messages, reads them in pieces of any size, and returns the bytes saved.
func pass(t *testing.T, s *socket, messages []message, between func()) uint64 {
	var saved atomic.Uint64
	w, r := NewWriter(s, &saved), NewReader(s)
	var want, got []byte
	room := make([]byte, 1<<20)
	receive := func() (int, error) {
		first, second := s.budget(), s.budget()
		n, err := r.Receive([][]byte{room[:first+1], room[first+1:][:second]})
		got = append(got, room[:n]...)
		return n, err
	}
	for _, m := range messages {
		want = append(append(want, m.header...), m.data...)
		w.Expect(m.dtype)
		for len(m.header)+len(m.data) > 0 {
			between()
			send := w.Lend
			if !m.lends {
				send = func(header, data []byte) (int, error) { return w.Send([][]byte{header, data}) }
			}
			n, sendErr := send(m.header, m.data)
			m.header, m.data = m.header[min(n, len(m.header)):], m.data[max(n-len(m.header), 0):]
			if _, err := receive(); errors.Join(sendErr, err) != nil {
				t.Fatal(sendErr, err)
			}
		}
	}
	// All that has been counted as sent must be in the socket.
	for s.isClosed = true; s.Len() > 0 || r.Holds(); {
		if n, err := receive(); n == 0 {
			t.Fatalf("the reader holds bytes, and gives none: %v", err)
		}
	}
	if !bytes.Equal(got, want) {
		t.Fatalf("%d bytes were sent, and %d others came", len(want), len(got))
	}
	return saved.Load()
}

func TestEveryByteArrivesWhateverTheLinkDoes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	noise := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	sources, saved := [][]byte{gradients(random, 1<<18), make([]byte, 1<<20), noise}, uint64(0)
	for range 20 {
		s := &socket{random: random}
		var messages []message
		for range 60 {
			dtype := kernel.Float32 + kernel.DType(random.IntN(6))
			messages = append(messages, message{noise[:random.IntN(65)], sources[random.IntN(3)][random.IntN(9):][:s.budget()], dtype, random.IntN(2) == 0})
		}
		saved += pass(t, s, messages, func() { s.limit = []float64{0, slowest, slowest, 1e15}[random.IntN(4)] })
	}
	if saved < 1<<20 {
		t.Errorf("only %d bytes were saved", saved)
	}
}

func TestOnlyFloatsOnASlowLinkArePacked(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	data := bytes.Repeat(gradients(random, 1<<18), 16)
	for _, c := range []struct {
		dtype kernel.DType
		limit float64
		most  float64
	}{{kernel.Float32, slowest, 0.88}, {kernel.Float32, 0, 1.00001}, {kernel.Int32, slowest, 1.00001}} {
		s := &socket{random: random, limit: c.limit}
		saved := pass(t, s, []message{{data: data, dtype: c.dtype, lends: true}}, func() {})
		isPacked := c.most < 1
		if float64(s.carried) > c.most*float64(len(data)) || (saved > 0) != isPacked || (s.lent < len(data)*9/10) != isPacked {
			t.Errorf("%+v: %d bytes took %d, of which %d were lent, and %d count as saved", c, len(data), s.carried, s.lent, saved)
		}
		if unexplained := s.carried + int(saved) - len(data); unexplained < 0 || unexplained > 100 {
			t.Errorf("%+v: %d bytes are neither sent nor saved", c, -unexplained)
		}
	}
}

func TestPackingGoesOnOnlyWhileItPays(t *testing.T) {
	// A batch takes 13 µs, which is 5 GB/s.
	const gigabit, took = 125e6, 13 * time.Microsecond
	for _, c := range []struct {
		what          string
		limit, saving float64
		hasCore, pays bool
	}{
		{"1 Gbit/s beside a busy program", gigabit, 0.13, false, true},
		{"10 Gbit/s beside a busy program", 10 * gigabit, 0.13, false, false},
		{"10 Gbit/s with a core", 10 * gigabit, 0.13, true, true},
		{"100 Gbit/s with a core", 100 * gigabit, 0.13, true, false},
		{"data that does not pack", gigabit, 0.01, true, false},
		{"a link that holds nothing up", 0, 0.9, true, false},
	} {
		var p policy
		all, packed := 0, 0
		for all < 1<<30 {
			run := p.plainRun(c.limit)
			if run == 0 {
				p.learn(batch{plain: batchBytes, saved: int(c.saving * batchBytes), took: took, limit: c.limit, hasCore: c.hasCore})
				run, packed = batchBytes, packed+batchBytes
			}
			all += run
		}
		if (c.pays && packed < all) || (!c.pays && packed > all/100) {
			t.Errorf("%s: %d of %d bytes were packed", c.what, packed, all)
		}
	}
}

func TestAnIdleMomentDoesNotStopPackingButAFastLinkDoes(t *testing.T) {
	var p policy
	for range 1000 {
		p.learn(batch{plain: batchBytes, saved: 8000, took: time.Microsecond, limit: 1e8})
	}
	packed := 0
	for ; p.plainRun(0) == 0; packed += batchBytes {
		p.learn(batch{plain: batchBytes, saved: 8000, took: time.Microsecond})
	}
	if packed != mostCredit {
		t.Errorf("%d bytes were packed after the link had become fast", packed)
	}
}

func FuzzReader(f *testing.F) {
	plain := gradients(rand.New(rand.NewPCG(5, 6)), 2*kernel.BlockElements)
	packed := make([]byte, kernel.MostPacked(len(plain)))
	packed = packed[:kernel.Pack(packed, plain, 4)]
	f.Add(appendPlain(append(header{len(plain), len(packed), 4}.appendTo(nil), packed...), plain[:5]), uint16(100))
	f.Add(bytes.Repeat([]byte{0xFF}, 100), uint16(1000))
	f.Add(append(header{batchBytes, 512, 4}.appendTo(nil), make([]byte, 512)...), uint16(1))
	f.Fuzz(func(t *testing.T, stream []byte, piece uint16) {
		s := &socket{random: rand.New(rand.NewPCG(7, 8)), isClosed: true}
		s.Write(stream)
		r, room, got := NewReader(s), make([]byte, int(piece)+1), 0
		r.left = 0
		for {
			n, err := r.Receive([][]byte{room})
			// Two bytes can stand for a block of zeros.
			if got += n; got > 256*len(stream) || (n == 0) == (err == nil) {
				t.Fatalf("%d bytes gave %d, and then %d with %v", len(stream), got-n, n, err)
			} else if errors.Is(err, io.EOF) || errors.Is(err, kernel.ErrBadPacking) {
				return
			} else if err != nil {
				t.Fatal(err)
			}
		}
	})
}
