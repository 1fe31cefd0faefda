package transport

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// The handshake, with the caller on the left:
//
//	hello →
//	      ← hello
//	proof →                  an HMAC of the role and both hellos
//	      ← proof            zeros if the caller's was wrong, so a stranger has nothing to guess against
//	      TLS, if either hello asks for it
//	      ← introduction
//	introduction →           only on the connection that won the race between addresses
//
// A hello has the same layout in every version, so that versions can name each other.
const (
	magic = "ringd\x00"

	roleCaller   = 'c'
	roleListener = 'l'
)

type hello struct {
	Version uint16
	Encrypt encryption
	JobTag  [16]byte
	Boot    uint64
	Nonce   [32]byte
}

// encryption is what one end asks for. The proofs cover it, so nobody between the ends can turn it down.
type encryption uint8

const (
	noEncryption encryption = iota
	// encryptAll is --encrypt, which all daemons must agree on.
	encryptAll
	// encryptThis is for a connection that may leave the site. Behind a NAT, only one end can tell.
	encryptThis
)

type introduction struct {
	Node     wire.Node `msgpack:"node"`
	Greeting []byte    `msgpack:"greeting"`
}

func (e *Endpoint) newHello(remote net.Addr) hello {
	h := hello{Version: wire.Version, JobTag: e.jobTag, Boot: e.config.Self.Boot}
	peer, isTCP := remote.(*net.TCPAddr)
	switch {
	case e.config.Encrypt == settings.On:
		h.Encrypt = encryptAll
	case e.config.Encrypt == settings.Unset && isTCP && netaddr.MayLeaveSite(peer.AddrPort().Addr(), e.book.subnets):
		h.Encrypt = encryptThis
	}
	rand.Read(h.Nonce[:])
	return h
}

func (h hello) encode() []byte {
	encoded, _ := binary.Append([]byte(magic), binary.LittleEndian, h) // its size is fixed
	return encoded
}

func readHello(stream io.Reader) (h hello, err error) {
	// The magic is read alone, so that a stranger with a short banner is recognised at once.
	start := make([]byte, len(magic))
	if _, err := io.ReadFull(stream, start); err != nil {
		return h, err
	}
	if string(start) != magic {
		return h, errStranger
	}
	err = binary.Read(stream, binary.LittleEndian, &h)
	return h, err
}

func compareHellos(ours, theirs hello) error {
	switch {
	case theirs.JobTag != ours.JobTag:
		return errOtherJob
	case theirs.Version != ours.Version:
		return &Rejection{fmt.Sprintf("it speaks protocol version %d and this daemon %d; install the same ringd on every node", theirs.Version, ours.Version), true}
	case theirs.Encrypt == encryptAll && ours.Encrypt != encryptAll:
		return &Rejection{"it runs with --encrypt and this daemon without; set it alike on every node", true}
	case ours.Encrypt == encryptAll && theirs.Encrypt != encryptAll:
		return &Rejection{"it runs without --encrypt and this daemon with it; set it alike on every node", true}
	}
	return nil
}

func (e *Endpoint) proof(role byte, caller, listener hello) []byte {
	mac := hmac.New(sha256.New, e.key)
	mac.Write(slices.Concat([]byte{role}, caller.encode(), listener.encode()))
	return mac.Sum(nil)
}

func readProof(stream io.Reader, want []byte) error {
	got := make([]byte, len(want))
	if _, err := io.ReadFull(stream, got); err != nil {
		return err
	}
	if !hmac.Equal(got, want) {
		return ErrWrongSecret
	}
	return nil
}

// call runs the caller's side, all but its introduction. A boot id of zero accepts any other daemon.
func (e *Endpoint) call(socket net.Conn, boot uint64) (*Conn, error) {
	ours := e.newHello(socket.RemoteAddr())
	if _, err := socket.Write(ours.encode()); err != nil {
		return nil, err
	}
	theirs, err := readHello(socket)
	if err != nil {
		return nil, err
	}
	if err := compareHellos(ours, theirs); err != nil {
		return nil, err
	}
	if boot != 0 && theirs.Boot != boot || boot == 0 && theirs.Boot == ours.Boot {
		return nil, errOtherDaemon
	}
	if _, err := socket.Write(e.proof(roleCaller, ours, theirs)); err != nil {
		return nil, err
	}
	if err := readProof(socket, e.proof(roleListener, ours, theirs)); err != nil {
		return nil, err
	}
	socket, err = e.secure(socket, tls.Client, ours, theirs)
	if err != nil {
		return nil, err
	}
	return readIntroduction(socket, theirs.Boot)
}

// answer runs the listener's side. It calls proved once the caller has shown the job's key.
func (e *Endpoint) answer(socket net.Conn, proved func() error) (*Conn, error) {
	theirs, err := readHello(socket)
	if err != nil {
		return nil, err
	}
	ours := e.newHello(socket.RemoteAddr())
	if _, err := socket.Write(ours.encode()); err != nil {
		return nil, err
	}
	if err := compareHellos(ours, theirs); err != nil {
		return nil, err
	}
	if err := readProof(socket, e.proof(roleCaller, theirs, ours)); err != nil {
		_, _ = socket.Write(make([]byte, sha256.Size)) // a courtesy: the handshake has failed already
		return nil, err
	}
	if err := proved(); err != nil {
		return nil, err
	}
	if _, err := socket.Write(e.proof(roleListener, theirs, ours)); err != nil {
		return nil, err
	}
	socket, err = e.secure(socket, tls.Server, ours, theirs)
	if err != nil {
		return nil, err
	}
	if err := e.introduce(socket, nil); err != nil {
		return nil, err
	}
	return readIntroduction(socket, theirs.Boot)
}

func (e *Endpoint) secure(socket net.Conn, side func(net.Conn, *tls.Config) *tls.Conn, ours, theirs hello) (net.Conn, error) {
	if ours.Encrypt == noEncryption && theirs.Encrypt == noEncryption {
		return socket, nil
	}
	config, err := e.tls()
	if err != nil {
		return nil, err
	}
	return side(socket, config), nil
}

func (e *Endpoint) introduce(stream io.Writer, greeting []byte) error {
	frame, err := wire.Frame(introduction{Node: e.config.Self, Greeting: greeting})
	if err == nil {
		_, err = stream.Write(frame)
	}
	return err
}

func readIntroduction(socket net.Conn, boot uint64) (*Conn, error) {
	var theirs introduction
	if err := wire.ReadFrame(socket, &theirs); err != nil {
		return nil, err
	}
	// Repeating the boot id inside TLS ties the encrypted session to the daemon that gave the proof.
	if theirs.Node.Boot != boot || boot == 0 {
		return nil, errOtherDaemon
	}
	return &Conn{Conn: socket, Peer: theirs.Node, Greeting: theirs.Greeting}, nil
}
