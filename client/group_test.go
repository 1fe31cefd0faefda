package client_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

// group is a job whose ranks are goroutines of the test, and whose daemons are real processes.
type group []*client.Comm

// connect puts rank r on node nodeOf[r].
func connect(t *testing.T, nodeOf []int, options ...client.Option) group {
	t.Helper()
	t.Setenv("RINGD_BINARY", testbed.Ringd(t))
	t.Setenv("RINGD_INTERFACE", "lo")
	id, err := client.NewUniqueID()
	if err != nil {
		t.Fatal(err)
	}
	comms, errs := make(group, len(nodeOf)), make([]error, len(nodeOf))
	var connecting sync.WaitGroup
	for rank, node := range nodeOf {
		connecting.Go(func() {
			comms[rank], errs[rank] = client.Connect(t.Context(),
				append([]client.Option{client.WithRank(rank, len(nodeOf), id), client.WithNodeName(fmt.Sprint("node", node))}, options...)...)
		})
	}
	connecting.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { comms.each(t, func(_ context.Context, c *client.Comm) error { return c.Close() }) })
	return comms
}

// each runs work on all ranks at once.
func (g group) each(t *testing.T, work func(context.Context, *client.Comm) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	errs := make([]error, len(g))
	var running sync.WaitGroup
	for rank, comm := range g {
		running.Go(func() {
			if err := work(ctx, comm); err != nil {
				errs[rank] = fmt.Errorf("rank %d: %w", rank, err)
				comm.Abort(err.Error())
			}
		})
	}
	running.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

var layouts = map[string][]int{
	"alone":  {0},
	"1x2":    {0, 0},
	"1x5":    {0, 0, 0, 0, 0},
	"2x1":    {0, 1},
	"3+1+1":  {0, 0, 0, 1, 2},
	"cyclic": {0, 1, 2, 0, 1, 2},
	"5x1":    {0, 1, 2, 3, 4},
}

func onEveryLayout(t *testing.T, work func(context.Context, *client.Comm) error, options ...client.Option) {
	for name, nodeOf := range layouts {
		t.Run(name, func(t *testing.T) { connect(t, nodeOf, options...).each(t, work) })
	}
}
