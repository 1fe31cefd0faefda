// Package transport makes the authenticated connections between the daemons of one job, and turns
// them into the non-blocking links that carry tensors.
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

	"github.com/ringd/ringd/internal/wire"
)

// Config says who a daemon is and what it demands of its peers.
type Config struct {
	JobID   string
	Secret  []byte
	Encrypt bool
	Self    wire.Node
	// AnyNetwork lets a dial also try the address from which a peer was heard, after those that it offers.
	AnyNetwork bool
	// Rejected, if set, hears of each handshake that failed with a HandshakeError, in either direction.
	Rejected func(remote net.Addr, err *HandshakeError)
}

// Endpoint dials and accepts connections for one daemon. It is safe for concurrent use.
type Endpoint struct {
	config Config
	key    []byte
	jobTag [16]byte
	tls    *tls.Config // nil without Encrypt
	book   *addressBook
}

// Conn is a connection whose other end has proved the job's key.
type Conn struct {
	net.Conn
	Peer wire.Node
	// Greeting is what the dialling side passed to Dial.
	Greeting []byte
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
	book, err := newAddressBook(config.Self)
	if err != nil {
		return nil, err
	}
	book.anyNetwork = config.AnyNetwork
	jobHash := sha256.Sum256([]byte("ringd job " + config.JobID))
	e := &Endpoint{config: config, key: keys[:sha256.Size], jobTag: [16]byte(jobHash[:]), book: book}
	if config.Encrypt {
		if e.tls, err = newTLSConfig(ed25519.NewKeyFromSeed(keys[sha256.Size:])); err != nil {
			return nil, fmt.Errorf("cannot make the job's certificate: %w", err)
		}
	}
	return e, nil
}

// newTLSConfig serves both ends. Every daemon of a job holds the same key pair, so pinning the
// public key replaces names, authorities and expiry dates.
func newTLSConfig(key ed25519.PrivateKey) (*tls.Config, error) {
	public := key.Public().(ed25519.PublicKey)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	if err != nil {
		return nil, err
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
				return &HandshakeError{Reason: WrongSecret}
			}
			return nil
		},
	}, nil
}

func (e *Endpoint) noteRejection(remote net.Addr, err error) {
	if rejection, ok := errors.AsType[*HandshakeError](err); ok && e.config.Rejected != nil {
		e.config.Rejected(remote, rejection)
	}
}
