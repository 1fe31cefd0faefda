package mesh

import (
	"net"
	"slices"
	"strings"
	"sync"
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
}

type trouble struct {
	subject, text string
	at            time.Time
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
	*list = append(without(*list, subject), trouble{subject, printable(text), time.Now()})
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
