// Package metrics serves a daemon's counters to Prometheus. They are read when it asks, and cost nothing otherwise.
package metrics

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"github.com/ringd/ringd/internal/wire"
)

// Anyone who can reach the port may connect, so each connection is bounded.
const (
	maxConnections = 16
	maxHeaderBytes = 16 << 10
	requestWithin  = 10 * time.Second
)

// Server is the HTTP endpoint. A nil one does nothing.
type Server struct {
	address string
	http    *http.Server
	faults  *prometheus.CounterVec
}

// Serve listens on an address until Close. status returns this node's reports only.
func Serve(address string, status func() *wire.Status, log *slog.Logger) (*Server, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	faults := prometheus.NewCounterVec(prometheus.CounterOpts{Name: "ringd_faults_total", Help: "Epochs that a fault has ended."}, []string{"cause"})
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(status), faults, collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	s := &Server{address: listener.Addr().String(), faults: faults, http: &http.Server{Handler: routes, MaxHeaderBytes: maxHeaderBytes,
		ReadTimeout: requestWithin, WriteTimeout: requestWithin, ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug)}}
	go func() {
		if err := s.http.Serve(netutil.LimitListener(listener, maxConnections)); !errors.Is(err, http.ErrServerClosed) {
			log.Warn("no longer serving metrics", "error", err)
		}
	}()
	return s, nil
}

// Address has the port that the kernel chose, if it was asked to.
func (s *Server) Address() string {
	if s == nil {
		return ""
	}
	return s.address
}

// CountFault records the fault that ended an epoch.
func (s *Server) CountFault(cause wire.Cause) {
	if s != nil {
		s.faults.WithLabelValues(wire.Printable(string(cause))).Inc()
	}
}

// Close drops any request in progress.
func (s *Server) Close() error {
	if s == nil {
		return nil
	}
	return s.http.Close()
}

// collector turns a status into samples. A group's counters start again with each epoch, which Prometheus takes as a reset.
type collector func() *wire.Status

// Describe announces nothing, which tells the registry that the set of series changes.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (status collector) Collect(out chan<- prometheus.Metric) {
	now := status()
	series{out: out}.gauge("ringd_groups_forming", "Groups that still wait for ranks.", float64(len(now.Forming)))
	for _, group := range now.Groups {
		layout := &group.Layout
		of := series{out: out}.with("group", fmt.Sprintf("%016x", layout.Group))
		of.with("launch", layout.Job).with("subgroup", strconv.FormatBool(layout.Name != "")).gauge("ringd_group_info", "What a group belongs to.", 1)
		of.gauge("ringd_group_epoch", "How often the group has recovered.", float64(layout.Epoch))
		of.gauge("ringd_group_ranks", "Ranks in the group, on all nodes.", float64(len(layout.Members)-len(group.Left)))
		for _, node := range group.Reports {
			for by, bytes := range map[string]uint64{"packing": node.Packed, "rounding": node.Rounded} {
				of.with("by", by).counter("ringd_group_saved_bytes_total", "Bytes that this node has not had to send.", float64(bytes))
			}
			for _, report := range node.Ranks {
				rank := of.with("rank", strconv.Itoa(layout.Members[report.Rank].ID))
				rank.counter("ringd_rank_collectives_total", "Collectives that the rank has finished.", float64(report.Finished))
				rank.counter("ringd_rank_wait_seconds_total", "Time that the rank has waited for others.", report.Waited.Seconds())
				rank.gauge("ringd_rank_stalled_seconds", "How long the rank's present call has made no progress.", report.Stalled.Seconds())
			}
			for _, report := range node.Links {
				link := of.with("peer", layout.Nodes[report.Peer].Host).with("peer_place", strconv.Itoa(report.Peer))
				if report.Transport != "" {
					link.with("transport", report.Transport).with("devices", strings.Join(report.Devices, ",")).gauge("ringd_link_info", "What carries the bytes to the peer.", 1)
				}
				link.counter("ringd_link_sent_bytes_total", "Bytes sent to the peer.", float64(report.Sent))
				link.counter("ringd_link_received_bytes_total", "Bytes received from the peer.", float64(report.Received))
				link.counter("ringd_link_retransmitted_segments_total", "TCP segments sent to the peer again.", float64(report.Retransmitted))
			}
		}
	}
}

// series is some labels, and where their samples go.
type series struct {
	out    chan<- prometheus.Metric
	labels prometheus.Labels
}

func (s series) with(label, value string) series {
	labels := prometheus.Labels{label: wire.Printable(value)}
	maps.Copy(labels, s.labels)
	return series{s.out, labels}
}

func (s series) gauge(name, help string, value float64) {
	s.emit(name, help, prometheus.GaugeValue, value)
}

func (s series) counter(name, help string, value float64) {
	s.emit(name, help, prometheus.CounterValue, value)
}

func (s series) emit(name, help string, kind prometheus.ValueType, value float64) {
	description := prometheus.NewDesc(name, help, nil, s.labels)
	metric, err := prometheus.NewConstMetric(description, kind, value)
	if err != nil {
		metric = prometheus.NewInvalidMetric(description, err)
	}
	s.out <- metric
}
