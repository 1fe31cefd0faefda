package watch

import (
	"strings"
	"testing"
	"time"
)

func TestCountdown(t *testing.T) {
	const never = time.Hour
	for _, test := range []struct {
		name      string
		isStuck   bool
		savesFor  time.Duration
		endsAfter time.Duration
		why       string
	}{
		{"idle", false, 0, 10 * time.Second, "not ended by itself"},
		{"stuck", true, 0, stuckAfter, "holds it up"},
		{"saving", false, 30 * time.Second, 40 * time.Second, "not ended by itself"},
		{"saving beside a call", true, 30 * time.Second, 30*time.Second + stuckAfter, "holds it up"},
		{"saving for ever", false, never, time.Minute, "within 1m0s"},
	} {
		c := countdown{patience: 10 * time.Second, limit: time.Minute}
		for range 1000 {
			if why := c.tick(false, test.isStuck, false); why != "" {
				t.Fatalf("%s: a job that is not lost is ended, since %s", test.name, why)
			}
		}
		why, elapsed := "", time.Duration(0)
		for ; why == "" && elapsed < never; elapsed += tickEvery {
			why = c.tick(true, test.isStuck, elapsed < test.savesFor)
		}
		if elapsed != test.endsAfter || !strings.Contains(why, test.why) {
			t.Errorf("%s: ended after %v, since %s; want %v and %q", test.name, elapsed, why, test.endsAfter, test.why)
		}
	}
}
