package transport

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
)

// Rejection says that the other end of a handshake is not the daemon that was wanted.
type Rejection struct {
	text string
	// IsMisconfigured marks a daemon of this job that was started otherwise.
	IsMisconfigured bool
}

func (r *Rejection) Error() string { return r.text }

var (
	errStranger    = &Rejection{text: "not a ringd daemon"}
	errOtherJob    = &Rejection{text: "a daemon of another job"}
	errOtherDaemon = &Rejection{text: "another daemon of this job"}
	// ErrWrongSecret is the Rejection of a daemon that cannot prove the job's key.
	ErrWrongSecret = &Rejection{"wrong secret, as when nodes share no home folder; give every node the same RINGD_SECRET or --secret-file, or give srun --mpi=pmi2", true}
)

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
	return slices.DeleteFunc(slices.Clone(e.errs), func(err error) bool { return err == nil })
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
	_, rejected := errors.AsType[*Rejection](err)
	return rejected || errors.Is(err, syscall.ECONNREFUSED)
}
