package mesh

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/settings"
)

var daemons = flag.Int("daemons", 16, "how many processes TestManyProcessesFindTheLeader starts")

func wantLeader(t *testing.T, m *Mesh, key uint64, leader *Mesh) {
	t.Helper()
	if got, err := m.Find(within(t, patience), key); err != nil || got.Boot != leader.Self().Boot {
		t.Fatalf("found %v, %v; want %v", got, err, leader.Self())
	}
}

func freeAddr(t *testing.T) string {
	s := must(listen(newJob(), nil))
	s.close()
	return s.offered()[0]
}

func TestManyProcessesFindTheLeader(t *testing.T) {
	job, began := newJob().JobID, time.Now()
	var children []child
	for i := range *daemons {
		children = append(children, spawn(t, order{JobID: job, Nodes: *daemons, Lead: i == *daemons/2, Find: true}))
	}
	var boots, found []string
	for _, c := range children {
		boots = append(boots, fmt.Sprint(c.node(t).Boot))
		found = append(found, receive(t, c.lines))
	}
	t.Logf("%d daemons in %v", *daemons, time.Since(began))
	if want := boots[*daemons/2 : *daemons/2+1]; !slices.Equal(slices.Compact(found), want) {
		t.Errorf("found %v, want %v", found, want)
	}
}

func TestALargeJobFindsItsLeaderWithoutTheMemberList(t *testing.T) {
	job := newJob()
	job.Nodes, job.Seeds = 1<<24, []string{freeAddr(t)}
	seed, leader, follower := open(t, job), open(t, job), open(t, job)
	leader.Claim(1, true, false)
	wantLeader(t, follower, 1, leader)
	if members := seed.gossip.list.NumMembers(); members != 1 {
		t.Errorf("the seed has traded lists with %d daemons", members-1)
	}
	// Without the seed, a link is enough.
	seed.Close(0)
	job.Seeds = nil
	late := open(t, job)
	watch(late, leader.Self())
	wantLeader(t, late, 1, leader)
}

func TestClaims(t *testing.T) {
	job := newJob()
	a, b, c := open(t, job), open(t, job), open(t, job)
	b.Claim(1, true, false)
	wantLeader(t, b, 1, b)
	wantLeader(t, c, 1, b)
	eventually(t, "full membership", func() bool { return len(a.Others()) == 2 && len(c.Others()) == 2 })

	leads := func(leader *Mesh) func() bool {
		return func() bool {
			claimant, _ := a.directory.claimant(1)
			return claimant.Node.Boot == leader.Self().Boot
		}
	}
	c.Claim(1, true, true)
	eventually(t, "the running claim wins", leads(c))
	c.Claim(1, false, false)
	eventually(t, "the forming claim is left", leads(b))
	b.Close(time.Second)
	eventually(t, "the claim leaves with its daemon", func() bool { _, ok := a.directory.claimant(1); return !ok })

	for key := range uint64(500) {
		c.Claim(1<<63+key, true, true)
	}
	wantLeader(t, a, 1<<63+499, c)
}

func TestAKilledLeadersClaimLapses(t *testing.T) {
	t.Parallel()
	job := newJob()
	m, leader := open(t, job), spawn(t, order{JobID: job.JobID, Lead: true})
	must(m.Find(within(t, patience), 1))
	check(t, leader.Kill())
	eventually(t, "the claim lapses", func() bool { _, ok := m.directory.claimant(1); return !ok })
}

func TestALateAndThenRestartedSeed(t *testing.T) {
	job := newJob()
	job.Seeds = []string{freeAddr(t)}
	squatter := must(net.ListenPacket("udp", job.Seeds[0]))
	leader := open(t, job)
	leader.Claim(1, true, false)
	eventually(t, "a failed visit", func() bool { return strings.Contains(leader.Trouble(), "connection refused") })
	discard(squatter)
	for range 2 {
		seed := open(t, job)
		if got := seed.Self().Addrs; !slices.Equal(got, job.Seeds) {
			t.Fatalf("the seed listens on %v, not %v", got, job.Seeds)
		}
		wantLeader(t, seed, 1, leader)
		seed.Close(0)
	}
}

func TestIslandsMergeWithoutTheFirstSeed(t *testing.T) {
	job := newJob()
	job.Seeds = []string{freeAddr(t)}
	defer discard(must(net.ListenPacket("udp", job.Seeds[0])))
	for range 6 {
		job.Seeds = append(job.Seeds, freeAddr(t))
	}
	var meshes []*Mesh
	for range 6 {
		meshes = append(meshes, open(t, job))
	}
	meshes[5].Claim(1, true, true)
	for _, m := range meshes {
		wantLeader(t, m, 1, meshes[5])
	}
}

func TestStrangersOnTheDerivedPorts(t *testing.T) {
	job := newJob()
	ports := derivePorts(job.JobID, defaultPortLow, defaultPortHigh)
	job.Seeds = []string{"localhost"}
	if mute, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", ports[0])); err == nil {
		defer discard(mute)
	}
	otherJob := newJob()
	otherJob.PortLow, otherJob.PortHigh = int(ports[1]), int(ports[1])
	if other, err := Open(otherJob); err == nil {
		defer other.Close(0)
		other.Claim(1, true, true)
	}
	a, b := open(t, job), open(t, job)
	a.Claim(1, true, false)
	wantLeader(t, b, 1, a)
}

func TestTroubleSaysWhyFindFails(t *testing.T) {
	for want, change := range map[string]func(*Config){
		"wrong secret": func(c *Config) { c.Secret = []byte("other") },
		"--encrypt":    func(c *Config) { c.Encrypt = settings.On },
	} {
		job := newJob()
		leader := open(t, job)
		leader.Claim(1, true, true)
		change(&job)
		m := open(t, job)
		eventually(t, "both know why", func() bool { return strings.Contains(m.Trouble(), want) && strings.Contains(leader.Trouble(), want) })
		if _, err := m.Find(within(t, 50*time.Millisecond), 1); !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "knows 0 others") {
			t.Errorf("with %s, got %v", want, err)
		}
	}
}

func TestBadConfig(t *testing.T) {
	taken := int(open(t, newJob()).sockets.port)
	for want, change := range map[string]func(*Config){
		"HOST:PORT":          func(c *Config) { c.Seeds = []string{"127.0.0.1:70000"} },
		"not a range":        func(c *Config) { c.PortLow, c.PortHigh = 9, 8 },
		"widen --port-range": func(c *Config) { c.PortLow, c.PortHigh = taken, taken },
		"matches no address": func(c *Config) { c.Interface = "absent0" },
		"secret is empty":    func(c *Config) { c.Secret = nil },
		"too long":           func(c *Config) { c.Host = strings.Repeat("x", 600) },
	} {
		job := newJob()
		change(&job)
		if _, err := Open(job); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
