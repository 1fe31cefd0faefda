package observe

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

// newSlowMachine limits all traffic between its nodes.
func newSlowMachine(t *testing.T) machine {
	m := newMachine(t)
	m.command(testbed.Tool(t, "ip") + " link set lo mtu 9000").MustRun(t)
	if result := m.command(testbed.Tool(t, "tc") + " qdisc add dev lo root tbf rate 100mbit burst 64k limit 16m").Run(t); result.Code != 0 {
		testbed.Missing(t, "a kernel that shapes traffic: "+result.Stderr)
	}
	return m
}

func (m machine) bytesSent() float64 {
	shown := m.command(testbed.Tool(m.t, "tc") + " -s qdisc show dev lo").MustRun(m.t).Stdout
	bytes, err := strconv.ParseFloat(regexp.MustCompile(`Sent (\d+) bytes`).FindStringSubmatch(shown)[1], 64)
	if err != nil {
		m.t.Fatal(err)
	}
	return bytes
}

// ringd bench checks each element. Its bfloat16 packs to about 70%.
func TestEveryCollectiveIsPackedOnASlowLinkUnlessEncrypted(t *testing.T) {
	const bytes = 4 << 20
	m := newSlowMachine(t)
	for _, c := range []struct {
		collective, flags string
		// copies is how many times the buffer crosses the network.
		copies float64
	}{
		{"all-reduce", "", 2}, {"all-reduce", "--streams 2", 2}, {"all-reduce", "--encrypt", 2}, {"all-gather", "", 1}, {"reduce-scatter", "", 1},
		{"broadcast", "", 1}, {"all-to-all", "", 1}, {"send-receive", "", 2},
	} {
		before := m.bytesSent()
		m.command(fmt.Sprintf("ringd run -n 2 --nodes 2 %s -- ringd bench --once --dtype bfloat16 --sizes %d --collective %s", c.flags, bytes, c.collective)).MustRun(t)
		if share := (m.bytesSent() - before) / (c.copies * bytes); (share < 1) == (c.flags == "--encrypt") {
			t.Errorf("%+v has sent %.2f of its bytes", c, share)
		}
	}
}

func TestTopAndTheMetricsShowTheBytesSaved(t *testing.T) {
	m := newSlowMachine(t)
	m.train(2, "--nodes 2 --metrics 127.0.0.1:0 -- trainer -bytes 4000000 -compress")
	frame := eventually(t, output(t, m.command("ringd top --interval 500ms")), "saved: ")
	if !regexp.MustCompile(`saved: [5-9]\d% of the bytes, [1-9]\S* .B/s by packing and [1-9]\S* .B/s by rounding`).MatchString(strings.Join(strings.Fields(frame), " ")) {
		t.Error(frame)
	}
	text := m.command(testbed.Tool(t, "curl") + " --silent --noproxy * http://" + *m.status("").Jobs[0].Daemon.Metrics + "/metrics").MustRun(t).Stdout
	if saved := regexp.MustCompile(`ringd_group_saved_bytes_total\{by="(packing|rounding)".*\} [1-9]`).FindAllString(text, -1); len(saved) != 2 {
		t.Error(text)
	}
}
