package attach

import (
	"context"
	"path/filepath"
	"time"

	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// tracePath is absolute, because the daemon may work in another folder.
func tracePath(s settings.Settings) string {
	if path, err := filepath.Abs(s.Trace); err == nil && s.Trace != "" {
		return path
	}
	return s.Trace
}

// AwaitTrace keeps a task alive until its launch's trace is written, or for a few seconds.
// Slurm kills a node's daemon as soon as the last task there has ended.
func AwaitTrace(socket, launch string, s settings.Settings) {
	if s.Trace == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
	defer cancel()
	// A daemon that is gone has written all that it will.
	if conn, _, err := Ask(ctx, socket, wire.Request{AwaitTrace: launch}); err == nil {
		conn.Close()
	}
}
