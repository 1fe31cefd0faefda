package watch

import (
	"strings"
	"testing"
	"time"
)

func TestCountdown(t *testing.T) {
	const never = time.Hour
	for _, test := range []struct {
		name         string
		isStuck      bool
		bytesPerTick int
		writesFor    time.Duration
		endsAfter    time.Duration
		why          string
	}{
		{"idle", false, 0, 0, 10 * time.Second, "not ended by itself"},
		{"stuck", true, 0, 0, stuckAfter, "holds it up"},
		{"stuck while sockets close", true, -100, time.Second, stuckAfter, "holds it up"},
		{"logging", false, 100, never, 10 * time.Second, "not ended by itself"},
		{"saving", false, savingBytes, 30 * time.Second, 40*time.Second - tickEvery, "not ended by itself"},
		{"saving beside a call", true, savingBytes, 30 * time.Second, 40*time.Second - tickEvery, "not ended by itself"},
		{"writing for ever", false, savingBytes, never, time.Minute, "within 1m0s"},
	} {
		written := uint64(1 << 30)
		c := countdown{patience: 10 * time.Second, limit: time.Minute, written: func() uint64 { return written }}
		for range 1000 {
			if why := c.tick(false, test.isStuck); why != "" {
				t.Fatalf("%s: a job that is not lost is ended, since %s", test.name, why)
			}
		}
		why, elapsed := "", time.Duration(0)
		for ; why == "" && elapsed < never; elapsed += tickEvery {
			if elapsed < test.writesFor {
				written += uint64(test.bytesPerTick)
			}
			why = c.tick(true, test.isStuck)
		}
		if elapsed != test.endsAfter || !strings.Contains(why, test.why) {
			t.Errorf("%s: ended after %v, since %s; want %v and %q", test.name, elapsed, why, test.endsAfter, test.why)
		}
	}
}
