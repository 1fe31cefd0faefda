package mail

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/data/rdma/rdmatest"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/testbed/fixture"
)

// allToAll returns each rank's transfer. A part's bytes name its call and its sender, and an output starts as zeros.
func allToAll(seq int, isPairwise bool, length func(from, to int) int) (transfers [3]*Transfer) {
	for rank := range transfers {
		transfers[rank] = &Transfer{Kind: plan.AllToAll, DType: kernel.Uint8, Pairwise: isPairwise, In: make([]buffer.Buffer, 3), Out: make([]buffer.Buffer, 3),
			Signature: &plan.Signature{Seq: uint64(seq), Kind: plan.AllToAll, DType: kernel.Uint8}}
	}
	for from, sender := range transfers {
		for to, receiver := range transfers {
			part := bytes.Repeat([]byte{byte(1 + 3*seq + from)}, length(from, to))
			sender.In[to], receiver.Out[from] = buffer.Host(part), buffer.Host(make([]byte, len(part)))
		}
	}
	return transfers
}

// judge stands in for the step of an exchange that is not pairwise.
func (g *group) judge(transfers [3]*Transfer) {
	var digest uint64
	for rank, t := range transfers {
		digest += g.posts[rank].Digest(t)
	}
	for _, t := range transfers {
		if !t.Pairwise {
			t.Verdict(digest == 0)
		}
	}
}

func isUntouched(t *Transfer) bool {
	return !t.Done() && !slices.ContainsFunc(t.Out, func(part buffer.Buffer) bool { return bytes.Count(part.Bytes(), []byte{0}) < part.Len() })
}

func TestExchangesInFlightMatchANaiveTwinAndHoldNoSendUp(t *testing.T) {
	for seed := range uint64(24) {
		random := rand.New(rand.NewPCG(seed, 0))
		g := newGroupOn(t, []*rdmatest.Fabric{nil, rdmatest.New(t, random)}[seed%2])
		late := random.IntN(3)
		var calls [][3]*Transfer
		for seq := range 3 {
			calls = append(calls, allToAll(seq, random.IntN(2) == 0, func(int, int) int { return []int{0, 0, 1, 5000, 300_000, plan.LendBytes + 1}[random.IntN(6)] }))
			for rank, transfer := range calls[seq] {
				if rank != late {
					g.posts[rank].Exchange(transfer)
				}
			}
		}
		send, receive := g.start((late+1)%3, plan.Send, late, 0, []byte{1}), g.start(late, plan.Receive, (late+1)%3, 0, []byte{0})
		g.mustSettle(t, 0, 1, 2)
		if !send.Done() || !receive.Done() || !isUntouched(calls[0][(late+1)%3]) {
			t.Fatalf("seed %d: a send is held up, or output was written before the verdict", seed)
		}
		for _, call := range calls {
			g.posts[late].Exchange(call[late])
			g.judge(call)
			g.mustSettle(t, random.IntN(3))
		}
		g.mustSettle(t, 0, 1, 2)
		for _, call := range calls {
			for to, receiver := range call {
				for from, sender := range call {
					if !receiver.Done() || !bytes.Equal(receiver.Out[from].Bytes(), sender.In[to].Bytes()) {
						t.Fatalf("seed %d: rank %d lacks rank %d's part: %v", seed, to, from, receiver.Mismatch)
					}
				}
			}
		}
	}
}

func TestAnExchangeThatDisagreesIsNamedAndWritesNothing(t *testing.T) {
	for want, spoil := range map[string]func([3]*Transfer){
		"rank 1 (node0) sent 5 uint8; rank 2 (node1) expected 0 uint8": func(x [3]*Transfer) { x[2].Out[1] = buffer.Buffer{} },
		"rank 1 (node0) sent 0 uint8; rank 2 (node1) expected 5 uint8": func(x [3]*Transfer) { x[1].In[2] = buffer.Buffer{} },
		"rank 2 (node1) sent 4 uint8; rank 2 (node1) expected 5 uint8": func(x [3]*Transfer) { x[2].In[2] = x[2].In[2].Slice(0, 4) },
		"rank 1 (node0) called all-to-all of uint8 after a recovery; rank 2 (node1) called all-to-all of uint8": func(x [3]*Transfer) {
			x[1].Signature.Flags = plan.Restarted
		},
	} {
		for _, isPairwise := range []bool{true, false} {
			g, transfers := newGroup(t), allToAll(0, isPairwise, func(int, int) int { return 5 })
			spoil(transfers)
			if !isPairwise && transfers[1].Signature.Flags != 0 {
				continue // the step would have found that
			}
			for rank, transfer := range transfers {
				g.posts[rank].Exchange(transfer)
			}
			g.judge(transfers)
			g.mustSettle(t, 0, 1, 2)
			if fault := transfers[2].Mismatch; fault == nil || fault.Message != "all-to-all #1 mismatch: "+want {
				t.Errorf("pairwise %v: got %v, and want %s", isPairwise, fault, want)
			}
			if slices.ContainsFunc(transfers[:], func(x *Transfer) bool { return !isUntouched(x) }) {
				t.Errorf("pairwise %v: output was written, although %s", isPairwise, want)
			}
		}
	}
}

// Each rank speaks once, and then only listens.
func TestSmallMailTakesOneTrip(t *testing.T) {
	g := newGroup(t)
	for seq := range 2 { // the first opens the links
		exchanges := allToAll(seq, true, func(int, int) int { return 8 })
		for rank, transfer := range exchanges {
			g.posts[rank].Exchange(transfer)
		}
		all := append(exchanges[:], g.start(0, plan.Send, 2, 0, make([]byte, remoteEagerBytes)), g.start(2, plan.Receive, 0, 0, make([]byte, remoteEagerBytes)))
		if seq == 0 {
			g.mustSettle(t, 0, 1, 2)
			continue
		}
		for _, post := range g.posts {
			for _, out := range slices.Concat(post.senders.all, post.exchangers.all) {
				if _, fault := post.put(out); fault != nil {
					t.Fatal(fault)
				}
				out.Channel = mute{out.Channel}
			}
		}
		g.mustSettle(t, 0, 1, 2)
		if index := slices.IndexFunc(all, func(x *Transfer) bool { return !x.Done() }); index >= 0 {
			t.Errorf("the %v needs more", all[index].Kind)
		}
	}
}

type mute struct{ Channel }

func (mute) Put(*shm.Packet, buffer.Buffer) (Outcome, error) { return Blocked, nil }

// device has host memory for its own, and copies at once.
type device []byte

func (d device) Load(window []byte, address uintptr)  { copy(window, d[address:]) }
func (d device) Store(address uintptr, window []byte) { copy(d[address:], window) }
func (device) Mark() buffer.Ticket                    { return 0 }
func (device) Reached(buffer.Ticket) (bool, error)    { return true, nil }

func onDevice(memory []byte) buffer.Buffer { return buffer.On(device(memory), 0, len(memory)) }

func TestPartsOnADeviceLeaveTheStagingFreeUntilTheVerdict(t *testing.T) {
	for _, isPairwise := range []bool{true, false} {
		g, transfers := newGroupOf(t, nil, fixture.Layout(1, 1, 1)), allToAll(0, isPairwise, func(int, int) int { return 1 << 20 })
		got := transfers[2].Out[0].Bytes()
		for _, transfer := range transfers {
			for rank := range 3 {
				transfer.In[rank], transfer.Out[rank] = onDevice(transfer.In[rank].Bytes()), onDevice(transfer.Out[rank].Bytes())
			}
		}
		g.posts[0].Exchange(transfers[0])
		g.mustSettle(t, 0, 1, 2)
		send := &Transfer{Kind: plan.Send, DType: kernel.Uint8, Partner: 1, Data: onDevice([]byte{1})}
		_ = g.posts[0].Start(send)
		g.start(1, plan.Receive, 0, 0, []byte{0})
		g.mustSettle(t, 0, 1, 2)
		if !send.Done() {
			t.Errorf("pairwise %v: a send waits for the exchange", isPairwise)
		}
		g.posts[1].Exchange(transfers[1])
		g.posts[2].Exchange(transfers[2])
		g.judge(transfers)
		g.mustSettle(t, 0, 1, 2)
		if !transfers[0].Done() || !transfers[1].Done() || !transfers[2].Done() || slices.Min(got) != 1 {
			t.Errorf("pairwise %v: not all has arrived", isPairwise)
		}
	}
}
