package job

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/job/pmi"
	"github.com/ringd/ringd/internal/job/pmix"
	"github.com/ringd/ringd/internal/settings"
)

const (
	uniqueIDKey     = "ringd.id"
	finalizeTimeout = 5 * time.Second
)

// A connection speaks PMI or PMIx.
type connection interface {
	Broadcast(ctx context.Context, key, value string) (string, error)
	Finalize(ctx context.Context) error
}

type opener func(context.Context) (connection, error)

// An answer is rank 0's value, and the layout as the launcher knows it.
type answer struct {
	value      string
	rank, size int
	// localRank and localSize are known if the latter is not zero.
	localRank, localSize int
}

// session is this process's one conversation with its launcher, which allows no second.
type session struct {
	wrapsChild atomic.Bool

	// turn is a lock that a waiter can give up on. It guards the rest.
	turn   chan struct{}
	asked  bool
	answer answer
	err    error
	held   connection
}

var launcher = session{turn: make(chan struct{}, 1)}

// KeepForChild makes Resolve leave the launcher's connection usable for a child's MPI_Init.
// Call it before Resolve, and Finalize after the child has ended.
func KeepForChild() { launcher.wrapsChild.Store(true) }

// Finalize ends the conversation with the launcher, if one is open. The wrapper and the C library call it
// at exit, and no sooner: it also ends PMI for MPI. A Go program need not: Resolve, or else MPI_Finalize, does it.
func Finalize() error {
	ctx, cancel := context.WithTimeout(context.Background(), finalizeTimeout)
	defer cancel()
	select {
	case launcher.turn <- struct{}{}:
		defer func() { <-launcher.turn }()
		return launcher.finalize()
	case <-ctx.Done():
		return errors.New("cannot finalize: another thread still waits for the launcher")
	}
}

func (l *session) finalize() error {
	held := l.held
	if held == nil {
		return nil
	}
	l.held = nil
	ctx, cancel := context.WithTimeout(context.Background(), finalizeTimeout)
	defer cancel()
	return held.Finalize(ctx)
}

// protocolOf returns how to reach the launcher that gave the identity, or nil. The variables of PMI and
// PMIx may also belong to an outer launcher, whose ranks are other ones.
func protocolOf(id env.Identity) opener {
	if id.Launcher == "slurm" || usesMaster(id) {
		return nil
	}
	return channelOf(id.Rank, id.Launcher != "openmpi" && id.Launcher != "pmix")
}

func channelOf(rank int, maySpeakPMI bool) opener {
	isOurs := func(name string) bool { return os.Getenv(name) == strconv.Itoa(rank) }
	switch {
	case maySpeakPMI && (os.Getenv("PMI_FD") != "" && isOurs("PMI_RANK") || os.Getenv("PMI_PORT") != "" && isOurs("PMI_ID")):
		return func(ctx context.Context) (connection, error) { return pmi.Open(ctx, os.LookupEnv) }
	case os.Getenv("PMIX_NAMESPACE") != "" && isOurs("PMIX_RANK"):
		return openPMIx
	}
	return nil
}

func openPMIx(ctx context.Context) (connection, error) {
	// With PMIx's shared-memory stores, a second process of the same rank fails in MPI_Init.
	if launcher.wrapsChild.Load() {
		if err := os.Setenv("PMIX_MCA_gds", "hash"); err != nil {
			return nil, err
		}
	}
	return pmix.Open(ctx)
}

// exchange hands a value that rank 0 makes to all ranks. Later calls get the first one's outcome.
func (l *session) exchange(ctx context.Context, open opener, id env.Identity, s settings.Settings, value func() (string, error)) (answer, error) {
	if open == nil {
		return answer{}, errors.New("the launcher's variables for PMI and PMIx are gone")
	}
	limit := s.StartWithin(CountNodes(id.Hosts, id.Size, id.LocalSize))
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf(
		"no answer in %v: every rank must reach ringd's start-up; if some are slow, raise --start-timeout", limit))
	defer cancel()
	select {
	case l.turn <- struct{}{}:
		defer func() { <-l.turn }()
	case <-ctx.Done():
		return answer{}, context.Cause(ctx)
	}
	if !l.asked {
		if ctx.Err() != nil {
			return answer{}, context.Cause(ctx)
		}
		l.asked = true
		l.answer, l.err = l.ask(ctx, open, id, value)
	}
	return l.answer, l.err
}

func (l *session) ask(ctx context.Context, open opener, id env.Identity, value func() (string, error)) (answer, error) {
	conn, err := open(ctx)
	if err != nil {
		return answer{}, err
	}
	got := answer{rank: id.Rank, size: id.Size}
	client, isPMI := conn.(*pmi.Client)
	if isPMI && client.Size > 0 {
		got.rank, got.size = client.Rank, client.Size
	}
	if server, isPMIx := conn.(*pmix.Client); isPMIx && id.Size == 0 {
		got.size, got.localRank, got.localSize, err = server.Layout(ctx)
		if err != nil {
			return answer{}, err
		}
	}
	if got.rank == 0 {
		got.value, err = value()
		if err != nil {
			return answer{}, err
		}
	}
	// After a failure nothing is finalized, so that the launcher ends the ranks that wait for this one.
	got.value, err = conn.Broadcast(ctx, uniqueIDKey, got.value)
	if err != nil {
		return answer{}, err
	}
	l.held = conn
	// Go has no atexit, so a Go program finalizes now. If it links MPI, MPI_Finalize does that for PMI-1.
	// Others wait, because an MPI_Init after a finalize fails or, under Open MPI 5, often hangs.
	if l.wrapsChild.Load() || isLibrary() || isPMI && pmi.MPILibrary() != "" {
		return got, nil
	}
	return got, l.finalize()
}

// isLibrary reports whether this code is a guest in a C or Python process, which may call MPI_Init at any time.
func isLibrary() bool {
	build, ok := debug.ReadBuildInfo()
	return ok && slices.ContainsFunc(build.Settings, func(s debug.BuildSetting) bool {
		return s.Key == "-buildmode" && (s.Value == "c-shared" || s.Value == "c-archive")
	})
}
