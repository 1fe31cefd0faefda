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

// Obstructed reports whether Trouble shows more than that some daemons have yet to start.
func (m *Mesh) Obstructed() bool {
	t, alone := &m.troubles, len(m.Others()) == 0
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.misconfigured) > 0 || (alone && len(t.failed) > 0 && !slices.ContainsFunc(t.failed, func(f trouble) bool { return f.refused }))
}

func (t *troubles) note(subject string, err error) { t.add(&t.failed, subject, err) }

func (t *troubles) noteRejection(remote net.Addr, err *transport.Rejection) {
	subject := "handshake"
	if addr, ok := remote.(*net.TCPAddr); ok {
		subject += " with " + addr.IP.String()
	}
	if err.IsMisconfigured {
		t.add(&t.misconfigured, subject, err)
	} else {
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
	*list = append(without(*list, subject), trouble{subject, wire.Printable(text), time.Now(), errors.Is(err, syscall.ECONNREFUSED)})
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

func hostOf(node wire.Node) string { return wire.Printable(node.Host) }
