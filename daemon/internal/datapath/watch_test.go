package datapath

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestOnlyAPeerThatIsAskedInVainIsStuck(t *testing.T) {
	for name, c := range map[string]struct {
		info  func(second uint64) unix.TCPInfo
		stuck bool
	}{
		"idle": {func(uint64) unix.TCPInfo { return unix.TCPInfo{Snd_wnd: 1} }, false},
		"slow and lossy": {func(s uint64) unix.TCPInfo {
			return unix.TCPInfo{Snd_wnd: 1, Unacked: 9, Retransmits: 2, Bytes_acked: s / 3}
		}, false},
		"a full receiver":    {func(uint64) unix.TCPInfo { return unix.TCPInfo{Unacked: 1, Retransmits: 1} }, false},
		"one lost probe":     {func(uint64) unix.TCPInfo { return unix.TCPInfo{Probes: 1} }, false},
		"no count of bytes":  {func(uint64) unix.TCPInfo { return unix.TCPInfo{Snd_wnd: 1, Unacked: 9} }, false},
		"data is dropped":    {func(s uint64) unix.TCPInfo { return unix.TCPInfo{Snd_wnd: 1, Unacked: 9, Retransmits: uint8(s)} }, true},
		"probes are dropped": {func(s uint64) unix.TCPInfo { return unix.TCPInfo{Probes: uint8(s)} }, true},
	} {
		var seen progress
		longest := seen.look(unix.TCPInfo{Snd_wnd: 1}, time.Millisecond)
		for second := range uint64(12) {
			longest = max(longest, seen.look(c.info(second), time.Duration(second+1)*time.Second))
		}
		if (longest >= 10*time.Second) != c.stuck {
			t.Errorf("%s: unanswered for %v", name, longest)
		}
	}
}

// gVisor has given these for a connection that was open, and for one that this end had shut down first.
func TestGVisorsTCPInfoIsNotTakenForLinuxs(t *testing.T) {
	open, ended := unix.TCPInfo{State: 1, Rtt: 517}, unix.TCPInfo{State: 6, Rtt: 591}
	if !isSparse(open) || isDelivered(open.State) || !isDelivered(ended.State) {
		t.Error("a connection would never be closed")
	}
	ends := newEnds(t, 2, 100)
	if err := send(t, ends, 0, 1, "x"); err != nil {
		t.Fatal(err)
	}
	ends[0].eachConnection(func(c *connection) {
		if c.isSparse != (c.info().Bytes_acked == 0) {
			t.Errorf("this system's is misjudged: %+v", c.info())
		}
	})
}
