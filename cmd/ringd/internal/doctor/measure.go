package doctor

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/cmd/ringd/internal/inspect"
	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

const (
	latencyRounds = 41
	// Transfers double from fewestBytes until one takes longEnough or has mostBytes.
	fewestBytes, mostBytes = 256 << 10, 64 << 20
	longEnough             = 200 * time.Millisecond
)

// ExamineTogether measures the ring's links. It returns all ranks' facts on rank 0, and nil elsewhere.
func ExamineTogether(ctx context.Context, comm *client.Comm, own Facts, j job.Job, s settings.Settings) ([]Facts, error) {
	all, err := gatherFacts(ctx, comm, own)
	if err != nil {
		return nil, err
	}
	isFirst := make([]uint8, comm.Size())
	for _, n := range byNode(all) {
		isFirst[n[0].Rank] = 1
	}
	if err := client.Broadcast(ctx, comm, isFirst, 0); err != nil {
		return nil, err
	}
	var ring []int // each node's first rank
	for rank := range isFirst {
		if isFirst[rank] == 1 {
			ring = append(ring, rank)
		}
	}
	if place := slices.Index(ring, comm.Rank()); place >= 0 && len(ring) > 1 {
		// Even nodes send first, so half the links are measured at once and no node has two.
		for _, sends := range []bool{place%2 == 0, place%2 == 1} {
			if sends {
				sockets := []string{job.SocketName(j.ID, s.NodeName), attach.StandingSocket(j, s)}
				own.Link, err = measureLink(ctx, comm, []int{comm.Rank(), ring[(place+1)%len(ring)]}, sockets)
			} else {
				_, err = measureLink(ctx, comm, []int{ring[(place+len(ring)-1)%len(ring)], comm.Rank()}, nil)
			}
			if err != nil {
				return nil, err
			}
		}
	}
	return gatherFacts(ctx, comm, own)
}

// gatherFacts returns all ranks' facts on rank 0. They travel padded to the length of the longest.
func gatherFacts(ctx context.Context, comm *client.Comm, own Facts) ([]Facts, error) {
	encoded, err := wire.Marshal(own)
	if err != nil {
		return nil, err
	}
	longest := []int64{int64(len(encoded))}
	if err := client.AllReduce(ctx, comm, longest, client.Max); err != nil {
		return nil, err
	}
	padded := make([]byte, min(longest[0], wire.MaxMessage))
	copy(padded, encoded)
	var gathered []byte
	if comm.Rank() == 0 {
		gathered = make([]byte, len(padded)*comm.Size())
	}
	if err := client.Gather(ctx, comm, gathered, padded, 0); err != nil {
		return nil, err
	}
	var all []Facts
	for piece := range slices.Chunk(gathered, len(padded)) {
		var facts Facts
		if err := wire.Unmarshal(piece, &facts); err != nil {
			return nil, err
		}
		facts.Rank = len(all)
		all = append(all, facts)
	}
	return all, nil
}

// measureLink times calls in a group of two, which takes the same way as the job's tensors.
func measureLink(ctx context.Context, comm *client.Comm, ranks []int, sockets []string) (_ *Link, err error) {
	pair, err := comm.Subgroup(ctx, ranks)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, pair.Close()) }()
	barriers := make([]time.Duration, latencyRounds)
	for round := range barriers {
		start := time.Now()
		if err := pair.Barrier(ctx); err != nil {
			return nil, err
		}
		barriers[round] = time.Since(start)
	}
	slices.Sort(barriers)
	link := &Link{Latency: barriers[latencyRounds/2]}
	link.BytesPerSecond, err = measureBandwidth(ctx, pair)
	if err != nil {
		return nil, err
	}
	report := reportOf(ctx, sockets, ranks)
	link.Address, link.Transport, link.Devices = report.Address, report.Transport, report.Devices
	// The other end must stay in the group until the daemon has been asked.
	return link, pair.Barrier(ctx)
}

func measureBandwidth(ctx context.Context, pair *client.Comm) (bytesPerSecond float64, err error) {
	data := make([]byte, mostBytes)
	for bytes, repeated := fewestBytes, false; ; {
		for i := 0; i < bytes; i += 4096 {
			data[i] = 1 // so that the time of page faults is not taken for the link's
		}
		if err := pair.Barrier(ctx); err != nil {
			return 0, err
		}
		start := time.Now()
		if err := client.Broadcast(ctx, pair, data[:bytes], 0); err != nil {
			return 0, err
		}
		// The receiver's clock has seen the data arrive, and both must agree on when to stop.
		took := []int64{int64(time.Since(start))}
		if err := client.AllReduce(ctx, pair, took, client.Max); err != nil {
			return 0, err
		}
		switch elapsed := time.Duration(took[0]); {
		case repeated:
			return float64(bytes) / elapsed.Seconds(), nil
		case elapsed >= longEnough || bytes == mostBytes:
			repeated = true // this one may have had to open a lane's link
		default:
			bytes *= 2
		}
	}
}

// reportOf asks the daemon, on whichever socket it is, about the pair's link.
func reportOf(ctx context.Context, sockets []string, ranks []int) wire.LinkReport {
	for _, socket := range sockets {
		if socket == "" {
			continue
		}
		status, err := inspect.Ask(ctx, socket, true)
		if err != nil {
			continue
		}
		for _, group := range status.Groups {
			if slices.Equal(group.Layout.IDs(), ranks) && group.Layout.Name != "" && len(group.Reports) > 0 && len(group.Reports[0].Links) > 0 {
				return group.Reports[0].Links[0]
			}
		}
	}
	return wire.LinkReport{Address: "address unknown"}
}
