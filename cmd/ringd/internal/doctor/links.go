package doctor

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/ringd/ringd/cmd/ringd/internal/top"
	"github.com/ringd/ringd/internal/wire"
)

const (
	// A link stands out if it has a third of the typical bandwidth, or thrice the latency and no less than slowLatency.
	outlier     = 3
	slowLatency = time.Millisecond
	// gigabit is in bytes per second. A cluster's management network seldom has more.
	gigabit = 125e6
)

// Link is a node's way to the next one in the ring.
type Link struct {
	// Address is the next node's, as this one is connected to it.
	Address string
	// Transport and Devices are as in a wire.LinkReport.
	Transport string
	Devices   []string
	// Latency is the time of a barrier between the two.
	Latency        time.Duration
	BytesPerSecond float64
}

func (f *Findings) judgeLinks(nodes []node) {
	var rates []float64
	var latencies []time.Duration
	for _, n := range nodes {
		if link := n[0].Link; link != nil {
			rates, latencies = append(rates, link.BytesPerSecond), append(latencies, link.Latency)
		}
	}
	if len(rates) == 0 {
		return
	}
	slices.Sort(rates)
	slices.Sort(latencies)
	typicalRate, typicalLatency := rates[len(rates)/2], latencies[(len(latencies)-1)/2]
	for place, n := range nodes {
		link, next := n[0].Link, nodes[(place+1)%len(nodes)].host()
		if link == nil {
			continue
		}
		name := n.host() + " -> " + next
		f.fact("link", "%s (%s): latency %s, bandwidth %s, over %s", name, link.Address, top.Latency(link.Latency), top.Rate(link.BytesPerSecond),
			wire.Via(link.Transport, link.Devices))
		if strings.Contains(link.Transport, "tcp") && len(n[0].RDMA) > 0 {
			f.warn(n.host(), "a link takes TCP, although the node has an active RDMA port", `see the daemon's line that starts with "using TCP, not RDMA"`)
		}
		remedy := fmt.Sprintf("if %s is on the wrong network, set --interface; else have the link checked, and meanwhile run with --exclude=%s", link.Address, n.host())
		switch {
		case link.BytesPerSecond*outlier < typicalRate:
			f.warn("", fmt.Sprintf("slow link: %s carries %s, and others %s; the whole ring runs at its pace", name, top.Rate(link.BytesPerSecond), top.Rate(typicalRate)), remedy)
		case link.Latency > max(typicalLatency*outlier, slowLatency):
			f.warn("", fmt.Sprintf("late link: %s takes %s, and others %s", name, top.Latency(link.Latency), top.Latency(typicalLatency)), remedy)
		}
	}
	if typicalRate < gigabit {
		f.warn("", "the ring carries less than 1 Gbit/s, as a management network would", "if the nodes have a faster network, name it: --interface ib0")
	}
}
