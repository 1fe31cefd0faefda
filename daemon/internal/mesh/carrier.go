package mesh

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/ringd/ringd/internal/wire"
)

// maxPacket exceeds what memberlist sends. A longer packet is cut, and so fails to decrypt.
const maxPacket = 2048

// carrier is memberlist's transport: packets use the daemon's UDP port, and streams are authenticated
// connections. memberlist knows one address for each member, so members are looked up by name instead.
type carrier struct {
	mesh    *Mesh
	packets chan *memberlist.Packet
	streams chan net.Conn

	offers    sync.Map // connections that the seeker has dialled, by made-up member name
	lastOffer atomic.Uint64
}

func newCarrier(m *Mesh) *carrier {
	return &carrier{mesh: m, packets: make(chan *memberlist.Packet), streams: make(chan net.Conn)}
}

func (c *carrier) receive() {
	buffer := make([]byte, maxPacket)
	for {
		n, from, err := c.mesh.sockets.udp.ReadFromUDP(buffer)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			c.mesh.config.Log.Debug("gossip: receive", "error", err)
			time.Sleep(pollPeriod)
			continue
		}
		if !wellSealed(buffer[:n]) {
			continue
		}
		select {
		case c.packets <- &memberlist.Packet{Buf: bytes.Clone(buffer[:n]), From: from, Timestamp: time.Now()}:
		case <-c.mesh.ctx.Done():
			return
		}
	}
}

// wellSealed admits only the encryption format that ringd sends. memberlist does not authenticate the
// byte that names the format, and may panic on a valid packet in which it names the older, padded one.
func wellSealed(packet []byte) bool {
	sealed, _, err := memberlist.RemoveLabelHeaderFromPacket(packet)
	return err == nil && len(sealed) > 0 && sealed[0] == 1
}

func (c *carrier) accept(conn net.Conn) {
	select {
	case c.streams <- conn:
	case <-c.mesh.ctx.Done():
		discard(conn)
	}
}

// offer returns a member name for which the next dial yields conn. withdraw closes conn.
func (c *carrier) offer(conn net.Conn) (name string, withdraw func()) {
	name = "seed-" + strconv.FormatUint(c.lastOffer.Add(1), 10)
	c.offers.Store(name, conn)
	stop := context.AfterFunc(c.mesh.ctx, func() { discard(conn) })
	return name, func() {
		stop()
		c.offers.Delete(name)
		discard(conn)
	}
}

func (c *carrier) lookUp(member memberlist.Address) (wire.Node, error) {
	boot := bootOf(member.Name)
	if boot == 0 {
		return wire.Node{}, fmt.Errorf("%q is not a member's name", member.Name)
	}
	if node := c.mesh.directory.lookUp(boot).Node; node.Boot != 0 {
		return node, nil
	}
	return wire.Node{Boot: boot, Addrs: []string{member.Addr}}, nil
}

func (c *carrier) WriteToAddress(packet []byte, member memberlist.Address) (time.Time, error) {
	node, err := c.lookUp(member)
	if err != nil {
		return time.Time{}, err
	}
	addr, ok := c.mesh.endpoint.Route(node)
	if !ok {
		return time.Time{}, fmt.Errorf("%s offers no address that this host can use", hostOf(node))
	}
	_, err = c.mesh.sockets.udp.WriteToUDPAddrPort(packet, addr)
	return time.Now(), err
}

func (c *carrier) DialAddressTimeout(member memberlist.Address, timeout time.Duration) (net.Conn, error) {
	conn, err := c.connect(member, timeout)
	if err != nil {
		return nil, err
	}
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		discard(conn)
		return nil, err
	}
	return conn, nil
}

func (c *carrier) connect(member memberlist.Address, timeout time.Duration) (net.Conn, error) {
	if conn, ok := c.offers.Load(member.Name); ok {
		return conn.(net.Conn), nil
	}
	node, err := c.lookUp(member)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(c.mesh.ctx, timeout)
	defer cancel()
	return c.mesh.dial(ctx, node, purposeGossip)
}

func (c *carrier) WriteTo(packet []byte, addr string) (time.Time, error) {
	return c.WriteToAddress(packet, memberlist.Address{Addr: addr})
}

func (c *carrier) DialTimeout(addr string, timeout time.Duration) (net.Conn, error) {
	return c.DialAddressTimeout(memberlist.Address{Addr: addr}, timeout)
}

func (c *carrier) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return c.mesh.sockets.addrs[0].AsSlice(), int(c.mesh.sockets.port), nil
}

func (c *carrier) PacketCh() <-chan *memberlist.Packet { return c.packets }
func (c *carrier) StreamCh() <-chan net.Conn           { return c.streams }

// Shutdown has nothing to do: the sockets are the Mesh's.
func (c *carrier) Shutdown() error { return nil }
