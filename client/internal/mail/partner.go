package mail

import (
	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/queue"
	"github.com/ringd/ringd/internal/data/shm"
)

// parcel is data on its way into a channel, as one packet or several.
type parcel struct {
	transfer *Transfer
	packet   shm.Packet
	data     buffer.Buffer
}

// partner is one other rank, or this one, at the end of a channel.
type partner struct {
	Channel
	lane, rank int
	// broken is set once the daemon has been told of an error on the link.
	broken bool
	// An offer or its answer does not wait behind a long transfer.
	urgent, bulk queue.Queue[parcel]
	// putting is the queue whose next packet the channel has begun.
	putting *queue.Queue[parcel]
	// eager receives the data of an offer.
	eager []byte
	// due counts the receipts and confirmations that are to come from it, and an exchange's part. Beyond those, an
	// exchange would read the next one's mail. isHeard says that the part's first packet has been seen.
	due     int
	isHeard bool
}

// partners holds those of one kind of mail: the local ranks, and then one for each link.
type partners struct {
	lane   int
	all    []*partner
	byRank map[int]*partner
}

func (ps *partners) add(rank int, channel Channel) {
	if ps.byRank == nil {
		ps.byRank = map[int]*partner{}
	}
	ps.byRank[rank] = &partner{Channel: channel, lane: ps.lane, rank: rank}
	ps.all = append(ps.all, ps.byRank[rank])
}
