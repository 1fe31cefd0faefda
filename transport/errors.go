package transport

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"syscall"

	"github.com/ringd/ringd/internal/wire"
)

// Reason says what the other end of a failed handshake turned out to be.
type Reason int

// The reasons, in the order in which a handshake checks them.
const (
	Stranger Reason = iota + 1
	OtherJob
	OtherVersion
	OtherEncryption
	OtherDaemon
	WrongSecret
)

// HandshakeError says that the other end is not the daemon that was wanted.
type HandshakeError struct {
	Reason Reason
	theirs hello
}

func (e *HandshakeError) Error() string {
	switch e.Reason {
	case OtherJob:
		return "a daemon of another job"
	case OtherVersion:
		return fmt.Sprintf("it speaks protocol version %d and this daemon %d; install the same ringd on every node", e.theirs.version, wire.Version)
	case OtherEncryption:
		if e.theirs.encrypt {
			return "it runs with --encrypt and this daemon without; set it alike on every node"
		}
		return "it runs without --encrypt and this daemon with it; set it alike on every node"
	case OtherDaemon:
		return "another daemon of this job"
	case WrongSecret:
		return "wrong secret, as when nodes share no home folder; give every node the same RINGD_SECRET or --secret-file, or give srun --mpi=pmi2"
	}
	return "not a ringd daemon"
}

// DialError lists each address that Dial tried, with its last error.
type DialError struct {
	// Gone is set if the daemon no longer listens: the address at which it once answered, or else
	// every address, refused the connection or belongs to someone else.
	Gone bool

	addrs []netip.AddrPort
	errs  []error // one for each address; nil if its turn never came
}

func (e *DialError) Error() string {
	var causes []string
	addrsByCause := map[string][]string{}
	for i, err := range e.errs {
		if err == nil {
			continue
		}
		cause := brief(err)
		if addrsByCause[cause] == nil {
			causes = append(causes, cause)
		}
		addrsByCause[cause] = append(addrsByCause[cause], e.addrs[i].String())
	}
	if len(causes) == 0 {
		return "it offers no address that this host can dial; set --interface"
	}
	for i, cause := range causes {
		causes[i] = fmt.Sprintf("%s (%s)", strings.Join(addrsByCause[cause], ", "), cause)
	}
	return "tried " + strings.Join(causes, ", ")
}

// Unwrap returns the errors of the addresses.
func (e *DialError) Unwrap() []error {
	var errs []error
	for _, err := range e.errs {
		if err != nil {
			errs = append(errs, err)
		}
	}
	return errs
}

var errNoAnswer = errors.New("no answer")

// brief drops the addresses and system call names that package net repeats in every error.
func brief(err error) string {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	if netErr, ok := errors.AsType[net.Error](err); ok && netErr.Timeout() {
		return errNoAnswer.Error()
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return "closed during the handshake"
	}
	return err.Error()
}

// conclusive tells "the daemon is not at this address" from a failure that may pass.
func conclusive(err error) bool {
	_, rejected := errors.AsType[*HandshakeError](err)
	return rejected || errors.Is(err, syscall.ECONNREFUSED)
}
