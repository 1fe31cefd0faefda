package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/ringd/ringd/internal/wire"
)

// Findings is the doctor's report. A problem stops a job, and a warning slows it down or may surprise.
type Findings struct {
	facts    []string
	troubles []trouble
}

type trouble struct {
	isProblem    bool
	hosts        []string
	what, remedy string
}

func (f *Findings) fact(topic, format string, args ...any) {
	f.facts = append(f.facts, fmt.Sprintf("%-10s %s", topic, fmt.Sprintf(format, args...)))
}

// Problem adds something that stops a job.
func (f *Findings) Problem(host, what, remedy string) { f.add(true, host, what, remedy) }

func (f *Findings) warn(host, what, remedy string) { f.add(false, host, what, remedy) }

// add says once what holds for many hosts.
func (f *Findings) add(isProblem bool, host, what, remedy string) {
	at := slices.IndexFunc(f.troubles, func(t trouble) bool { return t.what == what })
	if at < 0 {
		at, f.troubles = len(f.troubles), append(f.troubles, trouble{isProblem: isProblem, what: what, remedy: remedy})
	}
	if t := &f.troubles[at]; host != "" && !slices.Contains(t.hosts, host) {
		t.hosts = append(t.hosts, host)
	}
}

// Problems counts what would stop a job.
func (f *Findings) Problems() (count int) {
	for _, t := range f.troubles {
		if t.isProblem {
			count++
		}
	}
	return count
}

// Text is safe to print.
func (f *Findings) Text() string {
	lines := append(slices.Clone(f.facts), "")
	for _, label := range []string{"problem", "warning"} {
		for _, t := range f.troubles {
			if t.isProblem != (label == "problem") {
				continue
			}
			if len(t.hosts) > 0 {
				t.what = wire.HostList(t.hosts) + ": " + t.what
			}
			lines = append(lines, label+": "+t.what, "  remedy: "+t.remedy)
		}
	}
	lines = append(lines, fmt.Sprintf("problems: %d, warnings: %d", f.Problems(), len(f.troubles)-f.Problems()))
	for i, line := range lines {
		lines[i] = wire.Printable(line)
	}
	return strings.Join(lines, "\n") + "\n"
}

// Advise splits a message that ends with what to do, as those of ringd do. Otherwise the remedy is the fallback.
func Advise(message, fallback string) (what, remedy string) {
	if at := strings.LastIndex(message, ". "); at >= 0 {
		return message[:at], message[at+2:]
	}
	for _, verb := range []string{"set ", "use ", "replace ", "add ", "pass ", "or set "} {
		if at := max(strings.Index(message, ": "+verb), strings.Index(message, "; "+verb)); at >= 0 {
			return message[:at], message[at+2:]
		}
	}
	return message, fallback
}
