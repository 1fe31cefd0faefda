package settings

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/spf13/pflag"
)

const (
	maxText     = 4096
	maxNodeName = 128
	// Tickers run at a fraction of a duration, and deadlines at a multiple of it.
	minDuration = time.Millisecond
	MaxDuration = 10 * 365 * 24 * time.Hour
)

type value interface {
	pflag.Value
	reset()
	isDefault() bool
	validate() error
}

// field is a value that lives in a Settings.
type field[T comparable] struct {
	target  *T
	initial T
	kind    string
	parse   func(string) (T, error)
	check   func(T) error
}

func (f field[T]) String() string  { return fmt.Sprint(*f.target) }
func (f field[T]) Type() string    { return f.kind }
func (f field[T]) reset()          { *f.target = f.initial }
func (f field[T]) isDefault() bool { return *f.target == f.initial }
func (f field[T]) validate() error { return f.check(*f.target) }

func (f field[T]) Set(text string) error {
	parsed, err := f.parse(text)
	if err != nil {
		// What the standard parsers say is no help to a user.
		return errors.New("want " + syntax[f.kind])
	}
	if err := f.check(parsed); err != nil {
		return err
	}
	*f.target = parsed
	return nil
}

var syntax = map[string]string{
	"duration": "a number with a unit, such as 500ms, 10s or 30m",
	"bool":     "1, 0, true or false",
	"int":      "a whole number",
	"ports":    "LOW-HIGH, such as 50000-50100",
}

func duration(target *time.Duration, initial time.Duration) value {
	return field[time.Duration]{target, initial, "duration", time.ParseDuration, func(d time.Duration) error {
		if d != initial && (d < minDuration || d > MaxDuration) {
			return errors.New("want a time between 1ms and ten years")
		}
		return nil
	}}
}

func boolean(target *bool) value {
	return field[bool]{target, false, "bool", strconv.ParseBool, func(bool) error { return nil }}
}

// Switch is a setting that ringd decides unless the user has.
type Switch string

const (
	Unset Switch = ""
	On    Switch = "true"
	Off   Switch = "false"
)

func optional(target *Switch) value {
	parse := func(text string) (Switch, error) {
		on, err := strconv.ParseBool(text)
		return Switch(strconv.FormatBool(on)), err
	}
	return field[Switch]{target, Unset, "bool", parse, func(Switch) error { return nil }}
}

func count(target *int, limit int) value { return number(target, 0, limit) }

// number takes a value in a range, whose lowest is the default.
func number(target *int, lowest, highest int) value {
	return field[int]{target, lowest, "int", strconv.Atoi, func(n int) error {
		if n < lowest || n > highest {
			return fmt.Errorf("want a number from %d to %d", lowest, highest)
		}
		return nil
	}}
}

func verbatim(text string) (string, error) { return text, nil }

// choice takes one of the options; the first is the default.
func choice(target *string, options ...string) value {
	return choices{options, field[string]{target, options[0], "string", verbatim, func(chosen string) error {
		if !slices.Contains(options, chosen) {
			return errors.New("want one of " + strings.Join(options, ", "))
		}
		return nil
	}}}
}

type choices struct {
	options []string
	field[string]
}

// Choices is for shell completion.
func (c choices) Choices() []string { return c.options }

func text(target *string, check func(string) error) value {
	return field[string]{target, "", "string", verbatim, func(given string) error {
		switch {
		case len(given) > maxText:
			return fmt.Errorf("want at most %d bytes, not %d", maxText, len(given))
		case strings.ContainsFunc(given, unicode.IsControl):
			return errors.New("want text without control characters")
		case given == "" || check == nil:
			return nil
		}
		return check(given)
	}}
}

func checkJoin(address string) error {
	host, port, err := net.SplitHostPort(address)
	if number, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil || number == 0 || host == "" {
		return errors.New("want HOST:PORT, such as node01:7400 or [fd00::1]:7400")
	}
	return nil
}

func checkListenAddress(address string) error {
	_, port, err := net.SplitHostPort(address)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		return errors.New("want [HOST]:PORT, such as :9400")
	}
	return nil
}

func checkNodeName(name string) error {
	if len(name) > maxNodeName {
		return fmt.Errorf("want at most %d bytes, not %d", maxNodeName, len(name))
	}
	return nil
}

// PortRange holds the ports from Low to High, both included. The zero value allows any port.
type PortRange struct {
	Low  int `msgpack:"low"`
	High int `msgpack:"high"`
}

func (r PortRange) String() string {
	if r == (PortRange{}) {
		return ""
	}
	return fmt.Sprintf("%d-%d", r.Low, r.High)
}

func portRange(target *PortRange) value {
	return field[PortRange]{target, PortRange{}, "ports", parsePortRange, func(r PortRange) error {
		if r != (PortRange{}) && (r.Low < 1 || r.Low > r.High || r.High > 65535) {
			return errors.New("want LOW-HIGH with 1 <= LOW <= HIGH <= 65535")
		}
		return nil
	}}
}

func parsePortRange(text string) (PortRange, error) {
	if text == "" {
		return PortRange{}, nil
	}
	lowText, highText, _ := strings.Cut(text, "-")
	low, lowErr := strconv.Atoi(lowText)
	high, highErr := strconv.Atoi(highText)
	return PortRange{low, high}, errors.Join(lowErr, highErr)
}
