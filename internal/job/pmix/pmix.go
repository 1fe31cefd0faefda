// Package pmix hands one value from rank 0 to all ranks through the launcher's PMIx library, which it
// loads at run time, so that ringd builds without cgo and runs without PMIx.
package pmix

import (
	"context"
	"fmt"
	"runtime"
)

// Client is one PMIx_Init. The library counts them, so an MPI library in the same process has its own.
type Client struct {
	lib  *library
	self proc
	// stuck means that a call never returned, and that the next one might not either.
	stuck bool
}

// Open loads the library and connects to the launcher.
func Open(ctx context.Context) (*Client, error) {
	lib, err := load()
	if err != nil {
		return nil, err
	}
	c := &Client{lib: lib}
	if err := c.call(ctx, "PMIx_Init", func() int32 { return lib.init(&c.self, nil, 0) }); err != nil {
		return nil, err
	}
	return c, nil
}

// Layout returns the job's size, and this rank's place on its node. The local size is zero if the launcher does not say.
func (c *Client) Layout(ctx context.Context) (size, localRank, localSize int, err error) {
	everyone := &proc{namespace: c.self.namespace, rank: rankWildcard}
	size, err = c.number(ctx, everyone, "pmix.job.size")
	if err != nil {
		return 0, 0, 0, err
	}
	localRank, rankErr := c.number(ctx, &c.self, "pmix.lrank")
	localSize, err = c.number(ctx, everyone, "pmix.local.size")
	if err != nil || rankErr != nil || localRank >= localSize {
		return size, 0, 0, context.Cause(ctx)
	}
	return size, localRank, localSize, nil
}

func (c *Client) number(ctx context.Context, owner *proc, key string) (int, error) {
	var found *stringValue
	if err := c.call(ctx, "PMIx_Get of "+key, func() int32 { return c.lib.get(owner, key, nil, 0, &found) }); err != nil {
		return 0, err
	}
	return c.lib.takeNumber(found)
}

// Broadcast returns rank 0's value on every rank. All ranks must call it; the others pass "".
func (c *Client) Broadcast(ctx context.Context, key, text string) (string, error) {
	if text != "" {
		if err := c.call(ctx, "PMIx_Put", func() int32 { return c.put(key, text) }); err != nil {
			return "", err
		}
	}
	if err := c.call(ctx, "PMIx_Commit", c.lib.commit); err != nil {
		return "", err
	}
	if err := c.fence(ctx); err != nil {
		return "", err
	}
	var found *stringValue
	first := &proc{namespace: c.self.namespace}
	if err := c.call(ctx, "PMIx_Get", func() int32 { return c.lib.get(first, key, nil, 0, &found) }); err != nil {
		return "", err
	}
	text, err := c.lib.takeString(found)
	if err != nil {
		return "", err
	}
	// Rank 0 must not finalize while another rank has yet to fetch from it.
	return text, c.fence(ctx)
}

// fence collects no data, since only one value of one rank is needed.
func (c *Client) fence(ctx context.Context) error {
	everyone := &proc{namespace: c.self.namespace, rank: rankWildcard}
	return c.call(ctx, "PMIx_Fence", func() int32 { return c.lib.fence(everyone, 1, nil, 0) })
}

func (c *Client) put(key, text string) int32 {
	terminated := append([]byte(text), 0)
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(&terminated[0])
	return c.lib.put(scopeGlobal, key, &stringValue{kind: typeString, text: &terminated[0]})
}

// Finalize tells the launcher that this process ends in good order.
func (c *Client) Finalize(ctx context.Context) error {
	if c.stuck {
		return nil
	}
	return c.call(ctx, "PMIx_Finalize", func() int32 { return c.lib.finalize(nil, 0) })
}

// call gives a blocking C function a way out: when ctx ends, its thread is left behind.
func (c *Client) call(ctx context.Context, name string, function func() int32) error {
	done := make(chan int32, 1)
	go func() { done <- function() }()
	select {
	case status := <-done:
		if status != 0 {
			return fmt.Errorf("%s: %s (%d)", name, c.lib.errorString(status), status)
		}
		return nil
	case <-ctx.Done():
		c.stuck = true
		return fmt.Errorf("%s: %w", name, context.Cause(ctx))
	}
}
