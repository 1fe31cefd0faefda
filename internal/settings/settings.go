// Package settings holds what a user can tune. One table drives the flags, the RINGD_* variables,
// the defaults and the validation.
package settings

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
)

// Settings is shared by the trainers and the daemon of a job. The table describes each field.
type Settings struct {
	DeadAfter        time.Duration `msgpack:"dead_after"`
	Timeout          time.Duration `msgpack:"timeout"`
	StartTimeout     time.Duration `msgpack:"start_timeout"`
	HangAfter        time.Duration `msgpack:"hang_after"`
	Interface        string        `msgpack:"interface"`
	PortRange        PortRange     `msgpack:"port_range"`
	Secret           string        `msgpack:"secret"`
	SecretFile       string        `msgpack:"secret_file"`
	Join             string        `msgpack:"join"`
	Job              string        `msgpack:"job"`
	NodeName         string        `msgpack:"node_name"`
	Encrypt          Switch        `msgpack:"encrypt"`
	RoundOnce        bool          `msgpack:"round_once"`
	MinRanks         int           `msgpack:"min_ranks"`
	Streams          int           `msgpack:"streams"`
	LogLevel         string        `msgpack:"log_level"`
	LogFormat        string        `msgpack:"log_format"`
	Trace            string        `msgpack:"trace"`
	Report           string        `msgpack:"report"`
	Metrics          string        `msgpack:"metrics"`
	Binary           string        `msgpack:"binary"`
	GPUPath          string        `msgpack:"gpu_path"`
	Devices          string        `msgpack:"devices"`
	Transport        string        `msgpack:"transport"`
	RDMADevice       string        `msgpack:"rdma_device"`
	RDMAGIDIndex     int           `msgpack:"rdma_gid_index"`
	RDMATrafficClass int           `msgpack:"rdma_traffic_class"`
	RDMAServiceLevel int           `msgpack:"rdma_service_level"`
	RDMAPKeyIndex    int           `msgpack:"rdma_pkey_index"`
	// The daemon reads none of these.
	ReplaceBackend bool   `msgpack:"replace_backend"`
	Compress       string `msgpack:"compress"`
	Watch          bool   `msgpack:"watch"`
	WatchCompare   string `msgpack:"watch_compare"`
	CallSites      bool   `msgpack:"call_sites"`
}

// Host is this node's name in messages.
func (s Settings) Host() string {
	host, _ := os.Hostname() // Linux always has one
	return cmp.Or(s.NodeName, host)
}

// StartWithin is how long the start-up of a job on so many nodes may take. The default grows with the job.
func (s Settings) StartWithin(nodes int) time.Duration {
	const nodesPerMinute = 128
	if s.StartTimeout != defaultStartTimeout {
		return s.StartTimeout
	}
	return defaultStartTimeout + time.Duration(nodes/nodesPerMinute)*time.Minute
}

// Default returns the settings of a job that sets nothing.
func Default() Settings {
	var s Settings
	for _, row := range s.table() {
		row.value.reset()
	}
	return s
}

// Load returns the defaults, changed by the RINGD_* variables. An empty variable counts as unset.
func Load(lookup func(string) (string, bool)) (Settings, error) {
	s := Default()
	for _, row := range s.table() {
		text, _ := lookup(Variable(row.name))
		if text == "" {
			continue
		}
		if err := row.value.Set(text); err != nil {
			return Default(), row.blame(Variable(row.name), text, err)
		}
	}
	return s, nil
}

// Bind adds a flag for each setting. A flag that is not given leaves its field as it is.
func (s *Settings) Bind(flags *pflag.FlagSet) {
	for _, row := range s.table() {
		if row.secret {
			continue
		}
		flags.Var(row.value, row.name, row.usage)
		if row.value.Type() == "bool" {
			flags.Lookup(row.name).NoOptDefVal = "true"
		}
	}
}

// Validate checks settings that did not come through Load or flags.
func (s Settings) Validate() error {
	var problems []error
	for _, row := range s.table() {
		if err := row.value.validate(); err != nil {
			problems = append(problems, row.blame(Variable(row.name), row.value.String(), err))
		}
	}
	if s.Encrypt == On && s.Transport == "rdma" {
		problems = append(problems, errors.New("--encrypt means TCP, so it cannot go with --transport rdma"))
	}
	return errors.Join(problems...)
}

// Environ returns NAME=value for each setting that differs from its default.
func (s Settings) Environ() []string {
	var environ []string
	for _, row := range s.table() {
		if !row.value.isDefault() {
			environ = append(environ, Variable(row.name)+"="+row.value.String())
		}
	}
	return environ
}

// ReplaceIn returns a copy of environ from which Load yields exactly s. Appending Environ would let an
// inherited variable beat a flag that restores the default.
func (s Settings) ReplaceIn(environ []string) []string {
	rows := s.table()
	kept := slices.DeleteFunc(slices.Clone(environ), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.ContainsFunc(rows, func(r row) bool { return Variable(r.name) == name })
	})
	return append(kept, s.Environ()...)
}

// Logger returns a logger of the chosen level and format.
func (s Settings) Logger(out io.Writer) *slog.Logger {
	var level slog.Level
	if level.UnmarshalText([]byte(s.LogLevel)) != nil {
		level = slog.LevelWarn
	}
	options := &slog.HandlerOptions{Level: level}
	if s.LogFormat == "json" {
		return slog.New(slog.NewJSONHandler(out, options))
	}
	return slog.New(slog.NewTextHandler(out, options))
}

func (r row) blame(source, text string, err error) error {
	if r.secret || len(text) > maxText {
		return fmt.Errorf("%s: %w", source, err)
	}
	return fmt.Errorf("%s=%q: %w", source, text, err)
}
