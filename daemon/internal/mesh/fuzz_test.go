package mesh

import (
	"bytes"
	"testing"

	"github.com/ringd/ringd/internal/wire"
)

func FuzzFrame(f *testing.F) {
	f.Add(frame{kind: frameCall, id: 3, payload: []byte("payload")}.appendTo(nil))
	f.Add(bytes.Repeat([]byte{1}, 20))
	f.Fuzz(func(t *testing.T, input []byte) {
		if got, err := readFrame(bytes.NewReader(input)); err == nil && !bytes.HasPrefix(input, got.appendTo(nil)) {
			t.Errorf("read %v", got)
		}
	})
}

func FuzzCard(f *testing.F) {
	f.Add(must(card{Node: wire.Node{Boot: 2, Host: "node", Addrs: []string{"127.0.0.1:1"}}, Version: 3, Claims: []claim{{Key: 1, Running: true}}}.encode()))
	f.Fuzz(func(t *testing.T, input []byte) {
		c, err := decodeCard(input)
		if err != nil {
			return
		}
		d := newDirectory(wire.Node{Boot: 1})
		d.learn(c, fromRumour)
		if own := d.ownCard(); own.Version != 1 || len(own.Claims) > 0 {
			t.Errorf("a peer changed this daemon's card to %v", own)
		}
		for _, claim := range c.Claims {
			if _, ok := d.claimant(claim.Key); ok != (c.Node.Boot != 1 && !c.Left) {
				t.Errorf("%v: claimed is %v", c, ok)
			}
		}
		if encoded, err := c.encode(); err == nil && len(encoded) > maxCard {
			t.Errorf("a card of %d bytes", len(encoded))
		}
	})
}

func FuzzSeed(f *testing.F) {
	for _, text := range []string{"node01", "node01:80", "::1", "[::1]", "[::1]:80", "a:b:c", ":1"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if s, ok := parseSeed(text); ok && (s.host == "" || wire.Printable(s.text) != text) {
			t.Errorf("accepted %q", text)
		}
	})
}
