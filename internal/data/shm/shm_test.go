package shm

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/ringd/ringd/internal/data/plan"
)

func openTestWindow(t *testing.T, nodeOf []int, lanes int) (*Window, *plan.Topology) {
	t.Helper()
	topology, err := plan.NewTopology(nodeOf, 0, lanes)
	if err != nil {
		t.Fatal(err)
	}
	file, err := Create("test", WindowBytes(topology))
	if err != nil {
		t.Fatal(err)
	}
	if file.Truncate(0) == nil {
		t.Error("a window can be shrunk under its readers")
	}
	window, err := OpenWindow(file, topology)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = window.Close(), file.Close() })
	return window, topology
}

func TestATinyMessageSharesItsStampsCacheLine(t *testing.T) {
	var cell Cell
	if end := unsafe.Offsetof(cell.tiny) + unsafe.Sizeof(cell.tiny); end != 64 || unsafe.Offsetof(Rank{}.Cells)%lineBytes != 0 ||
		unsafe.Sizeof(cell)%lineBytes != 0 {
		t.Errorf("tiny ends at %d, cells start at %d and take %d each", end, unsafe.Offsetof(Rank{}.Cells), unsafe.Sizeof(cell))
	}
}

func TestTheDaemonsShareOfAWindowStaysWithinItsBudget(t *testing.T) {
	for _, shape := range [][2]int{{2, 1}, {2, 8}, {64, 1}, {64, 8}, {2, 64}} {
		nodes, locals := shape[0], shape[1]
		var nodeOf []int
		for rank := range nodes * locals {
			nodeOf = append(nodeOf, rank/locals)
		}
		window, _ := openTestWindow(t, nodeOf, plan.MaxLanes)
		l := window.layout
		touched := l.slotData + l.slots*l.chunkBytes + 2*locals*l.mailboxBytes
		if budget := (16 + 4*locals) << 20; touched > budget {
			t.Errorf("%d nodes of %d ranks: the daemon touches %d bytes", nodes, locals, touched)
		}
	}
}

func TestAMailboxIsAQueue(t *testing.T) {
	window, _ := openTestWindow(t, make([]int, 64), 1)
	mailbox, random := window.Mailbox(1, 3, 5), rand.New(rand.NewPCG(1, 1))
	var queued [][]byte
	for round := range 5000 {
		data := bytes.Repeat([]byte{byte(round), 1, 2}, random.IntN(window.MaxPayload()/3+1))
		if payload, room := mailbox.Reserve(uint32(len(data))); room && random.IntN(3) > 0 {
			copy(payload[1], data[copy(payload[0], data):])
			mailbox.Commit(&Packet{Length: uint32(len(data))})
			queued = append(queued, data)
			continue
		}
		if mailbox.Empty() != (len(queued) == 0) {
			t.Fatalf("round %d: %d packets are queued", round, len(queued))
		}
		if len(queued) == 0 {
			continue
		}
		var packet Packet
		err := mailbox.Peek(&packet)
		payload := mailbox.Payload(&packet)
		got := make([]byte, packet.Length)
		copy(got, slices.Concat(payload[0], payload[1]))
		if err != nil || !bytes.Equal(got, queued[0]) {
			t.Fatalf("round %d: the packet changed: %v", round, err)
		}
		mailbox.Take(&packet)
		queued = queued[1:]
	}
}

func TestNoRingIsLost(t *testing.T) {
	window, _ := openTestWindow(t, []int{0, 0}, 1)
	const turns = 5000
	turn, bell, done := &window.Ranks[0].Reduced, &window.RankBell, make(chan bool)
	for player := range uint64(2) {
		go func() {
			self, other := Sleeper(int(player)), Sleeper(int(1-player))
			for mine := player; mine < turns; mine += 2 {
				for armed := bell.Arm(self); turn.Load() != mine; armed = bell.Arm(self) {
					bell.Sleep(self, armed, time.Hour)
				}
				turn.Add(1)
				bell.Ring(other)
			}
			done <- true
		}()
	}
	for range 2 {
		select {
		case <-done:
		case <-time.After(time.Minute):
			t.Fatalf("asleep at turn %d", turn.Load())
		}
	}
}
