package client_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/ringd/ringd/client"
)

func TestTimeoutCountsFromTheCall(t *testing.T) {
	const timeout = 90 * time.Millisecond
	comms := connect(t, []int{0, 0}, client.WithTimeout(timeout))
	time.Sleep(2 * timeout)
	start := time.Now()
	err := comms[0].Barrier(t.Context())
	if fault, ok := errors.AsType[*client.Fault](err); !ok || fault.Cause != client.Timeout || !slices.Equal(fault.Ranks, []int{1}) {
		t.Errorf("a barrier that rank 1 never reaches gave %v", err)
	}
	if waited := time.Since(start); waited < timeout {
		t.Errorf("the call timed out after %v, before its %v were up", waited, timeout)
	}
}

func TestElasticAllToAllNeedsCountsOnceRanksAreMissing(t *testing.T) {
	comms := connect(t, []int{0, 0, 0}, client.WithMinRanks(2))
	if err := comms[2].Close(); err != nil {
		t.Fatal(err)
	}
	comms[:2].each(t, func(ctx context.Context, c *client.Comm) error {
		if err := c.Barrier(ctx); err != nil {
			return err
		}
		in, out := make([]int32, 6), make([]int32, 6)
		if err := client.AllToAll(ctx, c, out, in, nil, nil); !errors.Is(err, client.ErrInvalid) {
			return fmt.Errorf("three pieces for two members gave %v", err)
		}
		return client.AllToAll(ctx, c, out, in, []int{3, 3}, []int{3, 3})
	})
}
