package transport

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"io"
	"net"
	"slices"

	"github.com/ringd/ringd/internal/wire"
)

// The handshake, with the caller on the left:
//
//	hello →
//	      ← hello
//	proof →                  an HMAC of the role and both hellos
//	      ← proof            zeros if the caller's was wrong, so a stranger has nothing to guess against
//	      TLS, with Encrypt
//	      ← introduction
//	introduction →           only on the connection that won the race between addresses
//
// A hello has the same layout in every version, so that versions can name each other.
const (
	magic     = "ringd\x00"
	helloSize = len(magic) + 2 + 1 + 16 + 8 + 32

	roleCaller   = 'c'
	roleListener = 'l'
)

type hello struct {
	version uint16
	encrypt bool
	jobTag  [16]byte
	boot    uint64
	nonce   [32]byte
}

type introduction struct {
	Node     wire.Node `msgpack:"node"`
	Greeting []byte    `msgpack:"greeting"`
}

func (e *Endpoint) newHello() hello {
	h := hello{version: wire.Version, encrypt: e.config.Encrypt, jobTag: e.jobTag, boot: e.config.Self.Boot}
	rand.Read(h.nonce[:])
	return h
}

func (h hello) encode() []byte {
	var encrypt byte
	if h.encrypt {
		encrypt = 1
	}
	encoded := binary.LittleEndian.AppendUint16([]byte(magic), h.version)
	encoded = append(append(encoded, encrypt), h.jobTag[:]...)
	return append(binary.LittleEndian.AppendUint64(encoded, h.boot), h.nonce[:]...)
}

func readHello(stream io.Reader) (hello, error) {
	var encoded [helloSize]byte
	// The magic is read alone, so that a stranger with a short banner is recognised at once.
	if _, err := io.ReadFull(stream, encoded[:len(magic)]); err != nil {
		return hello{}, err
	}
	if string(encoded[:len(magic)]) != magic {
		return hello{}, &HandshakeError{Reason: Stranger}
	}
	body := encoded[len(magic):]
	if _, err := io.ReadFull(stream, body); err != nil {
		return hello{}, err
	}
	return hello{
		version: binary.LittleEndian.Uint16(body),
		encrypt: body[2] != 0,
		jobTag:  [16]byte(body[3:]),
		boot:    binary.LittleEndian.Uint64(body[19:]),
		nonce:   [32]byte(body[27:]),
	}, nil
}

func compareHellos(ours, theirs hello) error {
	switch {
	case theirs.jobTag != ours.jobTag:
		return &HandshakeError{Reason: OtherJob}
	case theirs.version != ours.version:
		return &HandshakeError{Reason: OtherVersion, theirs: theirs}
	case theirs.encrypt != ours.encrypt:
		return &HandshakeError{Reason: OtherEncryption, theirs: theirs}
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
		return &HandshakeError{Reason: WrongSecret}
	}
	return nil
}

// call runs the caller's side, all but its introduction. A boot id of zero accepts any other daemon.
func (e *Endpoint) call(socket net.Conn, boot uint64) (*Conn, error) {
	ours := e.newHello()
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
	if boot != 0 && theirs.boot != boot || boot == 0 && theirs.boot == ours.boot {
		return nil, &HandshakeError{Reason: OtherDaemon}
	}
	if _, err := socket.Write(e.proof(roleCaller, ours, theirs)); err != nil {
		return nil, err
	}
	if err := readProof(socket, e.proof(roleListener, ours, theirs)); err != nil {
		return nil, err
	}
	if e.tls != nil {
		socket = tls.Client(socket, e.tls)
	}
	return readIntroduction(socket, theirs.boot)
}

// answer runs the listener's side. It calls proved once the caller has shown the job's key.
func (e *Endpoint) answer(socket net.Conn, proved func() error) (*Conn, error) {
	theirs, err := readHello(socket)
	if err != nil {
		return nil, err
	}
	ours := e.newHello()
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
	if e.tls != nil {
		socket = tls.Server(socket, e.tls)
	}
	if err := e.introduce(socket, nil); err != nil {
		return nil, err
	}
	return readIntroduction(socket, theirs.boot)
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
		return nil, &HandshakeError{Reason: OtherDaemon}
	}
	return &Conn{Conn: socket, Peer: theirs.Node, Greeting: theirs.Greeting}, nil
}
