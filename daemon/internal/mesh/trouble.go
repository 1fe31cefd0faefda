package mesh

import (
	"errors"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unicode"

	"github.com/ringd/ringd/internal/wire"
	"github.com/ringd/ringd/transport"
)

const (
	// maxTroubles applies to misconfigurations and to other failures separately, so that a long list
	// of absent seeds cannot hide a wrong secret.
	maxTroubles    = 4
	maxTroubleText = 600
	troubleLife    = 5 * time.Minute
)

// troubles keeps the latest failure for each of a few subjects, oldest first.
type troubles struct {
	mu                    sync.Mutex
	misconfigured, failed []trouble
	wrongSecret           atomic.Bool
}

type trouble struct {
	subject, text string
	at            time.Time
	// refused is what a node says whose daemon has yet to start.
	refused bool
}

// Trouble describes recent rejected handshakes and failed dials in one line, or returns "".
func (m *Mesh) Trouble() string {
	t := &m.troubles
	t.mu.Lock()
	defer t.mu.Unlock()
	var lines []string
	for _, recent := range slices.Concat(t.misconfigured, t.failed) {
		if time.Since(recent.at) < troubleLife {
			lines = append(lines, recent.subject+": "+recent.text)
		}
	}
	return strings.Join(lines, "; ")
}

// MetWrongSecret reports whether a dial of this daemon's has failed for that reason. Anybody could make an incoming one do so.
func (m *Mesh) MetWrongSecret() bool { return m.troubles.wrongSecret.Load() }

func (t *troubles) noteWrongSecret(err error) {
	if failure, ok := errors.AsType[*transport.DialError](err); ok && slices.ContainsFunc(failure.Unwrap(), func(cause error) bool {
		rejection, ok := errors.AsType[*transport.HandshakeError](cause)
		return ok && rejection.Reason == transport.WrongSecret
	}) {
		t.wrongSecret.Store(true)
	}
}

// Obstructed reports whether Trouble shows more than that some daemons have yet to start.
func (m *Mesh) Obstructed() bool {
	t, alone := &m.troubles, len(m.Others()) == 0
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.misconfigured) > 0 || (alone && len(t.failed) > 0 && !slices.ContainsFunc(t.failed, func(f trouble) bool { return f.refused }))
}

func (t *troubles) note(subject string, err error) { t.add(&t.failed, subject, err) }

func (t *troubles) noteRejection(remote net.Addr, err *transport.HandshakeError) {
	subject := "handshake"
	if addr, ok := remote.(*net.TCPAddr); ok {
		subject += " with " + addr.IP.String()
	}
	switch err.Reason {
	case transport.WrongSecret, transport.OtherVersion, transport.OtherEncryption:
		t.add(&t.misconfigured, subject, err)
	case transport.Stranger, transport.OtherJob:
		t.note(subject, err)
	}
}

func (t *troubles) add(list *[]trouble, subject string, err error) {
	text := strings.Join(strings.Fields(err.Error()), " ")
	if len(text) > maxTroubleText {
		text = text[:maxTroubleText] + "..."
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	*list = append(without(*list, subject), trouble{subject, printable(text), time.Now(), errors.Is(err, syscall.ECONNREFUSED)})
	*list = (*list)[max(len(*list)-maxTroubles, 0):]
}

func (t *troubles) forget(subject string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.failed = without(t.failed, subject)
}

func without(list []trouble, subject string) []trouble {
	return slices.DeleteFunc(list, func(old trouble) bool { return old.subject == subject })
}

func hostOf(node wire.Node) string { return printable(node.Host) }

// printable keeps a peer's text from acting on a terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, text)
}
