package metrics

import (
	"io"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/wire"
)

var quiet = slog.New(slog.DiscardHandler)

func serve(t *testing.T, status func() *wire.Status) *Server {
	t.Helper()
	server, err := Serve("127.0.0.1:0", status, quiet)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = server.Close() })
	return server
}

// request returns the status code and ringd's own samples.
func request(t *testing.T, server *Server, method, path string) (int, []string) {
	t.Helper()
	asked, err := http.NewRequestWithContext(t.Context(), method, "http://"+server.Address()+path, nil)
	if err != nil {
		t.Fatal(err)
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(asked)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		t.Fatal(err)
	}
	return response.StatusCode, slices.DeleteFunc(strings.Split(string(body), "\n"), func(line string) bool { return !strings.HasPrefix(line, "ringd_") })
}

func TestAScrapeHasTheDocumentedSeriesAndNamesRanksAsLaunched(t *testing.T) {
	group := wire.GroupStatus{Layout: wire.Layout{Group: 0xab, Epoch: 2, Job: "job\n\xff", Name: "pair"}, Left: []int{2},
		Reports: []wire.NodeReport{{Ranks: []wire.RankReport{{Rank: 0, Finished: 41, Waited: 1500 * time.Millisecond, Stalled: 3 * time.Second}},
			Links: []wire.LinkReport{{Peer: 1, Sent: 100, Received: 200, Retransmitted: 7}}, Packed: 30, Rounded: 50}}}
	group.Layout.Seat(5, wire.Node{Boot: 1, Host: "a"}, 0)
	group.Layout.Seat(6, wire.Node{Boot: 2, Host: "b"}, 0)
	group.Layout.Seat(7, wire.Node{Boot: 2, Host: "b"}, 0)
	server := serve(t, func() *wire.Status {
		return &wire.Status{Groups: []wire.GroupStatus{group}, Forming: []string{"another"}}
	})
	for _, cause := range []wire.Cause{wire.RankLost, wire.Mismatch, wire.RankLost} {
		server.CountFault(cause)
	}
	want := `ringd_faults_total{cause="mismatch"} 1
ringd_faults_total{cause="rank-lost"} 2
ringd_group_epoch{group="00000000000000ab"} 2
ringd_group_info{group="00000000000000ab",launch="job ` + "\uFFFD" + `",subgroup="true"} 1
ringd_group_ranks{group="00000000000000ab"} 2
ringd_group_saved_bytes_total{by="packing",group="00000000000000ab"} 30
ringd_group_saved_bytes_total{by="rounding",group="00000000000000ab"} 50
ringd_groups_forming 1
ringd_link_received_bytes_total{group="00000000000000ab",peer="b",peer_place="1"} 200
ringd_link_retransmitted_segments_total{group="00000000000000ab",peer="b",peer_place="1"} 7
ringd_link_sent_bytes_total{group="00000000000000ab",peer="b",peer_place="1"} 100
ringd_rank_collectives_total{group="00000000000000ab",rank="5"} 41
ringd_rank_stalled_seconds{group="00000000000000ab",rank="5"} 3
ringd_rank_wait_seconds_total{group="00000000000000ab",rank="5"} 1.5`
	if code, samples := request(t, server, "GET", "/metrics"); strings.Join(samples, "\n") != want {
		t.Errorf("status %d:\n%s\nwant:\n%s", code, strings.Join(samples, "\n"), want)
	}
}

func TestOnlyAScrapeReadsTheStatus(t *testing.T) {
	var reads atomic.Int32
	server := serve(t, func() *wire.Status {
		reads.Add(1)
		return new(wire.Status)
	})
	for _, step := range []struct {
		method, path string
		code, reads  int
	}{{"GET", "/", 404, 0}, {"POST", "/metrics", 405, 0}, {"GET", "/metrics", 200, 1}, {"GET", "/metrics", 200, 2}} {
		if code, _ := request(t, server, step.method, step.path); code != step.code || int(reads.Load()) != step.reads {
			t.Errorf("%+v: status %d after %d reads", step, code, reads.Load())
		}
	}
}

func TestATakenPortLeavesAServerThatDoesNothing(t *testing.T) {
	status := func() *wire.Status { return new(wire.Status) }
	second, err := Serve(serve(t, status).Address(), status, quiet)
	second.CountFault(wire.Timeout)
	if err == nil || second.Address() != "" || second.Close() != nil {
		t.Errorf("it serves at %q, with error %v", second.Address(), err)
	}
}
