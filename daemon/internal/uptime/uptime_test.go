package uptime

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestLongGapCountsAsOneStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clock := New(2 * time.Second)
		for _, step := range []struct{ gap, want time.Duration }{
			{time.Second, time.Second}, {time.Hour, 3 * time.Second}, {time.Second, 4 * time.Second},
		} {
			time.Sleep(step.gap)
			if got := clock.Now(); got != step.want {
				t.Errorf("after a gap of %v: got %v, want %v", step.gap, got, step.want)
			}
		}
	})
}
