package mesh

import (
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"

	"github.com/hashicorp/memberlist"

	"github.com/ringd/ringd/internal/wire"
)

const (
	maxCard = memberlist.MetaMaxSize
	// maxBareCard leaves room for ten claims; the usual host leaves room for over thirty.
	maxBareCard = maxCard - 140
	maxOffered  = 16
)

// card is what a daemon says about itself. It travels as memberlist's meta, and in notes.
type card struct {
	Node wire.Node `msgpack:"n"`
	// Version grows with each change, so that copies may arrive in any order and by any way.
	Version uint64  `msgpack:"v"`
	Claims  []claim `msgpack:"c"` // oldest first
	Left    bool    `msgpack:"l"`
}

type claim struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by the encoder
	Key      uint64
	Running  bool
}

// fitNode drops a node's worst addresses until its card has room for claims.
func fitNode(node wire.Node) (wire.Node, error) {
	for node.Addrs = node.Addrs[:min(len(node.Addrs), maxOffered)]; len(node.Addrs) > 0; node.Addrs = node.Addrs[:len(node.Addrs)-1] {
		if encoded, err := wire.Marshal(card{Node: node}); err != nil || len(encoded) <= maxBareCard {
			return node, err
		}
	}
	return node, fmt.Errorf("a host name of %d bytes is too long", len(node.Host))
}

// encode drops the oldest claims that do not fit.
func (c card) encode() ([]byte, error) {
	c.Claims = c.Claims[max(len(c.Claims)-maxCard/3, 0):] // a claim takes three bytes or more
	for {
		encoded, err := wire.Marshal(c)
		if err != nil || len(encoded) <= maxCard {
			return encoded, err
		}
		if len(c.Claims) == 0 {
			return nil, errors.New("a daemon's host name and addresses exceed gossip's limit")
		}
		c.Claims = c.Claims[1:]
	}
}

func decodeCard(encoded []byte) (card, error) {
	var c card
	if len(encoded) > maxCard {
		return c, fmt.Errorf("a member's description of %d bytes exceeds the limit of %d", len(encoded), maxCard)
	}
	if err := wire.Unmarshal(encoded, &c); err != nil {
		return c, err
	}
	if c.Node.Boot == 0 || len(c.Node.Addrs) > maxOffered {
		return c, errors.New("a member's description has no boot id or too many addresses")
	}
	return c, nil
}

// machine is random where the kernel does not say which boot this is.
func machine() uint32 {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return rand.Uint32()
	}
	return crc32.ChecksumIEEE(boot)
}
