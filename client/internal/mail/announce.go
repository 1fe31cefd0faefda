package mail

import (
	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/wire"
)

// A send ends only once its receive is known to fit. Between nodes, a receive that comes first says so at once, and does not
// accept the offer later. The two packets cross, and the send takes one trip.
//
// The sender gives each such announcement to its oldest send with that tag that lacks an answer. That is the one which the
// receive will match, because answers arrive in order, and no receive is announced behind one that may take the offer first.

// manner is how a receive answers its sender.
type manner uint8

const (
	accepts manner = iota
	announced
	// obstructs accepts too, but waits for an offer from another node, and so keeps later receives from being announced.
	obstructs
)

type announcement struct {
	packet shm.Packet
	place  queue.Place[*announcement]
}

type announcements struct {
	// unanswered holds sends to other nodes, and early the announcements that lack a send, which count says.
	unanswered queue.Lists[address, *Transfer]
	early      queue.Lists[address, *announcement]
	count      int
	// obstructing counts receives.
	obstructing int
}

// announce takes a receive that has found no offer. It opens no link, since the send may never come.
func (p *Post) announce(t *Transfer) {
	if t.Partner != AnySource && !p.isRemote(t.Partner) {
		return
	}
	out := p.senders.byRank[t.Partner]
	if out == nil || p.announcements.obstructing > 0 || t.Data.OnDevice() || t.Watched {
		t.manner = obstructs
		p.announcements.obstructing++
		return
	}
	t.manner = announced
	p.enqueue(t, out, shm.Packet{Kind: shm.Ready, Tag: t.Tag, Fit: uint8(t.Fit), Total: uint64(t.Data.Len())}, buffer.Buffer{})
}

func (a *announcements) matched(receive *Transfer) {
	if receive.manner == obstructs {
		a.obstructing--
	}
}

func (p *Post) awaitAnswer(t *Transfer) {
	a, to := &p.announcements, address{t.Partner, t.Tag}
	if !p.isRemote(t.Partner) {
		return
	}
	if early := a.early.First(to); early != nil {
		a.early.Remove(to, &early.place)
		a.count--
		p.pair(t, &early.packet)
		return
	}
	t.isUnanswered = true
	a.unanswered.Push(to, &t.byTag, t)
}

func (p *Post) stopAwaiting(t *Transfer) {
	if t.isUnanswered {
		t.isUnanswered = false
		p.announcements.unanswered.Remove(address{t.Partner, t.Tag}, &t.byTag)
	}
}

func (p *Post) takeReady(packet *shm.Packet) *wire.Fault {
	a, from := &p.announcements, address{int(packet.From), packet.Tag}
	if t := a.unanswered.First(from); t != nil {
		p.stopAwaiting(t)
		p.pair(t, packet)
		return nil
	}
	if a.count == maxOffers {
		return new(p.layout.Blame(int(packet.From), wire.Mismatch, "waits for %s, which has %d receives that it has not served",
			p.layout.Who(p.rank), maxOffers))
	}
	early := &announcement{packet: *packet}
	a.early.Push(from, &early.place, early)
	a.count++
	return nil
}

// pair gives a send its announcement. One that does not fit goes on waiting, and its receiver names the mismatch.
func (p *Post) pair(t *Transfer, ready *shm.Packet) {
	if Fit(ready.Fit).takes(ready.Total, ready.DType, uint64(t.Data.Len()), t.DType) {
		p.accepted(t, !p.isEager(t) && !t.Watched && t.Data.Len() > 0)
	}
}
