package settings

import (
	"bytes"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"

	"github.com/ringd/ringd/internal/wire"
)

func lookupIn(environ ...string) func(string) (string, bool) {
	return func(name string) (string, bool) {
		for _, entry := range environ {
			if text, ok := strings.CutPrefix(entry, name+"="); ok {
				return text, true
			}
		}
		return "", false
	}
}

var everything = Settings{
	DeadAfter: time.Second, Timeout: 90 * time.Second, StartTimeout: 1500 * time.Millisecond, Interface: "^docker0",
	PortRange: PortRange{5000, 5010}, Secret: "a=b c", SecretFile: "/key", Join: "[::1]:7", Job: "j", NodeName: "n",
	Encrypt: Off, RoundOnce: true, MinRanks: 2, Streams: 8, LogLevel: "debug", LogFormat: "json", Trace: "t.json", Report: "r.html",
	Metrics: ":9400", Binary: "/bin/ringd", GPUPath: "peer", Devices: "1,3", ReplaceBackend: true, CallSites: true,
	Transport: "tcp", RDMADevice: "^mlx5_0", RDMAGIDIndex: 3, RDMATrafficClass: 104, RDMAServiceLevel: 3, RDMAPKeyIndex: 1,
	Watch: true, WatchCompare: "before", HangAfter: time.Hour, Compress: "int8",
}

func TestEveryFieldSurvivesEnvironAndMsgpack(t *testing.T) {
	environ := everything.Environ()
	if fields := reflect.TypeFor[Settings]().NumField(); len(environ) != fields {
		t.Fatalf("%d variables for %d fields: %q", len(environ), fields, environ)
	}
	if loaded, err := Load(lookupIn(environ...)); err != nil || loaded != everything {
		t.Errorf("loaded %+v, %v", loaded, err)
	}
	encoded, err := wire.Marshal(everything)
	var decoded Settings
	if err != nil || wire.Unmarshal(encoded, &decoded) != nil || decoded != everything {
		t.Errorf("decoded %+v, %v", decoded, err)
	}
}

func TestDefaults(t *testing.T) {
	s, err := Load(lookupIn("RINGD_TIMEOUT="))
	want := Settings{DeadAfter: 10 * time.Second, Timeout: 30 * time.Minute, StartTimeout: time.Minute,
		LogLevel: "warn", LogFormat: "text", GPUPath: "staged", Transport: "auto", RDMAGIDIndex: -1, RDMAServiceLevel: -1, RDMAPKeyIndex: -1,
		WatchCompare: "behind", Compress: "none"}
	if err != nil || s != want || s.Validate() != nil || len(s.Environ()) != 0 {
		t.Errorf("got %+v, %v", s, err)
	}
	s.Encrypt, s.Transport = On, "rdma"
	if s.Validate() == nil {
		t.Error("RDMA with encryption passed validation")
	}
	if (Settings{}).Validate() == nil {
		t.Error("zero timeouts passed validation")
	}
}

func TestBadVariablesAreNamed(t *testing.T) {
	for _, entry := range []string{
		"RINGD_DEAD_AFTER=10", "RINGD_TIMEOUT=-1s", "RINGD_PORT_RANGE=9-8", "RINGD_PORT_RANGE=80", "RINGD_PORT_RANGE=1-65536",
		"RINGD_JOIN=node01", "RINGD_JOIN=:80", "RINGD_ENCRYPT=maybe", "RINGD_STREAMS=9", "RINGD_MIN_RANKS=-1",
		"RINGD_LOG_LEVEL=loud", "RINGD_METRICS=9400", "RINGD_NODE_NAME=a\x1b[2J", "RINGD_SECRET=hidden\n",
	} {
		name, _, _ := strings.Cut(entry, "=")
		_, err := Load(lookupIn(entry))
		if err == nil || !strings.Contains(err.Error(), name) || strings.ContainsAny(err.Error(), "\x1b") ||
			strings.Contains(err.Error(), "hidden") {
			t.Errorf("%q: %v", entry, err)
		}
	}
}

func TestFlagsBeatVariablesAlsoInAChild(t *testing.T) {
	environ := []string{"RINGD_TIMEOUT=5s", "RINGD_STREAMS=2", "RINGD_SIZES=8,4K", "RINGD_TASK_SIZE=4"}
	s := Default()
	flags := pflag.NewFlagSet("bench", pflag.ContinueOnError)
	s.Bind(flags)
	sizes, size := flags.String("sizes", "", ""), flags.Int("size", 0, "")
	if err := flags.Parse([]string{"--timeout", "30m", "--encrypt"}); err != nil {
		t.Fatal(err)
	}
	if err := FillFlags(flags, lookupIn(environ...)); err != nil {
		t.Fatal(err)
	}
	if s.Timeout != 30*time.Minute || s.Streams != 2 || s.Encrypt != On || *sizes != "8,4K" || *size != 0 {
		t.Errorf("got %+v, sizes %q, size %d", s, *sizes, *size)
	}
	if child, err := Load(lookupIn(s.ReplaceIn(environ)...)); err != nil || child != s {
		t.Errorf("the child got %+v, %v", child, err)
	}
	if flags.Lookup("secret") != nil {
		t.Error("the secret has a flag")
	}
}

func TestLogger(t *testing.T) {
	var out bytes.Buffer
	Default().Logger(&out).Info("quiet")
	everything.Logger(&out).Debug("loud")
	if got := out.String(); strings.Contains(got, "quiet") || !strings.Contains(got, `"msg":"loud"`) {
		t.Errorf("logged %q", got)
	}
}

func TestManualListsEverySetting(t *testing.T) {
	page, err := os.ReadFile("../../docs/settings.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, row := range new(Settings).table() {
		if !bytes.Contains(page, []byte("`"+Variable(row.name)+"`")) {
			t.Errorf("%s is missing", Variable(row.name))
		}
	}
}

func TestOnlyNearMissesAreWarnedOf(t *testing.T) {
	got := Misspelt([]string{"RINGD_TIMOUT=5s", "ringd_dead_after=1s", "RINGD_TIMEOUT=5s", "RINGD_JSON=1", "RINGD_TASK_JOB=a", "RINGD_NODES=2", "PATH=/"})
	if len(got) != 2 || !strings.HasSuffix(got[0], "RINGD_TIMEOUT?") || !strings.HasSuffix(got[1], "RINGD_DEAD_AFTER?") {
		t.Errorf("%q", got)
	}
}
