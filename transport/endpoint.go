// Package transport makes the authenticated connections between the daemons of one job, and turns
// them into the sockets that carry tensors. Only the daemon uses it, and any release may change it.
package transport

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/big"
	"net"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// Config says who a daemon is and what it demands of its peers.
type Config struct {
	JobID  string
	Secret []byte
	// Encrypt that is unset covers the connections that may leave the site.
	Encrypt settings.Switch
	Self    wire.Node
	// AnyNetwork lets a dial also try the address from which a peer was heard, after those that it offers.
	AnyNetwork bool
	// Rejected hears of each handshake, in either direction, whose other end was no daemon of this job with its settings.
	Rejected func(remote net.Addr, err *Rejection)
}

// Endpoint dials and accepts connections for one daemon. It is safe for concurrent use.
type Endpoint struct {
	config Config
	key    []byte
	jobTag [16]byte
	// tls is made when a connection first needs it.
	tls  func() (*tls.Config, error)
	book *addressBook
}

// Conn is a connection whose other end has proved the job's key.
type Conn struct {
	net.Conn
	Peer wire.Node
	// Greeting is what the dialling side passed to Dial.
	Greeting []byte
}

// IsEncrypted reports whether either end has asked for TLS.
func (c *Conn) IsEncrypted() bool {
	_, secure := c.Conn.(*tls.Conn)
	return secure
}

// Close leaves out TLS's closing alert, which can block on a frozen peer.
func (c *Conn) Close() error {
	if secure, ok := c.Conn.(*tls.Conn); ok {
		return secure.NetConn().Close()
	}
	return c.Conn.Close()
}

// NewEndpoint derives the job's keys.
func NewEndpoint(config Config) (*Endpoint, error) {
	if len(config.Secret) == 0 {
		return nil, errors.New("the job's secret is empty; set RINGD_SECRET or --secret-file")
	}
	keys, err := hkdf.Key(sha256.New, config.Secret, []byte(config.JobID), "ringd links", sha256.Size+ed25519.SeedSize)
	if err != nil {
		return nil, fmt.Errorf("cannot derive the job's key: %w", err)
	}
	book, err := newAddressBook(config.Self, config.AnyNetwork)
	if err != nil {
		return nil, err
	}
	jobHash := sha256.Sum256([]byte("ringd job " + config.JobID))
	e := &Endpoint{config: config, key: keys[:sha256.Size], jobTag: [16]byte(jobHash[:]), book: book}
	e.tls = sync.OnceValues(func() (*tls.Config, error) { return newTLSConfig(ed25519.NewKeyFromSeed(keys[sha256.Size:])) })
	return e, nil
}

// newTLSConfig serves both ends. Every daemon of a job holds the same key pair, so pinning the
// public key replaces names, authorities and expiry dates.
func newTLSConfig(key ed25519.PrivateKey) (*tls.Config, error) {
	public := key.Public().(ed25519.PublicKey)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	if err != nil {
		return nil, fmt.Errorf("cannot make the job's certificate: %w", err)
	}
	return &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		Certificates:                []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		ClientAuth:                  tls.RequireAnyClientCert,
		InsecureSkipVerify:          true,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if len(state.PeerCertificates) == 0 || !public.Equal(state.PeerCertificates[0].PublicKey) {
				return ErrWrongSecret
			}
			return nil
		},
	}, nil
}

func (e *Endpoint) noteRejection(remote net.Addr, err error) {
	if rejection, ok := errors.AsType[*Rejection](err); ok && rejection != errOtherDaemon {
		e.config.Rejected(remote, rejection)
	}
}

// avoidPacing takes a socket off BBR, if that is the system's default. A collective sends in bursts, from
// which BBR learns too low a rate, and it then paces with a timer per burst. Any other default is the site's choice.
func avoidPacing(conn net.Conn) {
	_ = wire.WithFd(conn, func(fd int) error { // it is only slower otherwise
		current, err := unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION)
		// Users may always choose Reno, and CUBIC only where the site allows it.
		if strings.HasPrefix(current, "bbr") && unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "cubic") != nil {
			return unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
		}
		return err
	})
}
