package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// Options are what a program may state instead of its launcher and its environment. Zero values state nothing.
type Options struct {
	// Rank and Size count only beside a UniqueID.
	UniqueID   string
	Rank, Size int
	// LocalSize counts the ranks on this node. A job that is known to fit on one opens no network port.
	LocalSize             int
	Timeout, StartTimeout time.Duration
	MinRanks              int
	RoundOnce             bool
	NodeName              string
}

// NewUniqueID makes the id of a job, one of whose ranks will run on this host.
func NewUniqueID() (string, error) {
	s, err := settings.Load(os.LookupEnv)
	if err != nil {
		return "", err
	}
	return job.NewUniqueID(s)
}

// busyGroups is how many may wait in the background at once before a rank needs more threads.
const busyGroups = 2

// Connect returns when all ranks of the job have called it.
func Connect(ctx context.Context, options Options) (*Comm, error) {
	s, err := options.settings()
	if err != nil {
		return nil, err
	}
	j, err := options.job(ctx, s)
	if err != nil {
		return nil, err
	}
	// ringd run has seen to it before the first start. A restart must not fail for the report's sake.
	if os.Getenv("RINGD_RESTART_COUNT") == "" || !filepath.IsAbs(s.Report) {
		if err := s.PrepareReport(); err != nil {
			return nil, err
		}
	}
	if j.Rank == 0 {
		warn(s, settings.Misspelt(os.Environ()))
	}
	if s.MinRanks > j.Size {
		return nil, fmt.Errorf("--min-ranks is %d, but the job has only %d ranks", s.MinRanks, j.Size)
	}
	var first *epoch
	if shortage := process.ReserveThreads(busyGroups * engine.ThreadsPerSleeper); shortage != nil {
		err = shortage
	} else {
		first, err = join(ctx, j, s)
	}
	if _, isFault := errors.AsType[*wire.Fault](err); !isFault && process.ShortageOf(err) != nil {
		return nil, fmt.Errorf("rank %d (%s) %w", j.Rank, s.Host(), process.ShortageOf(err))
	} else if err != nil {
		return nil, err
	}
	return newComm(first), nil
}

func (o Options) settings() (settings.Settings, error) {
	s, err := settings.Load(os.LookupEnv)
	if err != nil {
		return s, err
	}
	s.Timeout = cmp.Or(o.Timeout, s.Timeout)
	s.StartTimeout = cmp.Or(o.StartTimeout, s.StartTimeout)
	s.MinRanks = cmp.Or(o.MinRanks, s.MinRanks)
	s.NodeName = cmp.Or(o.NodeName, s.NodeName)
	s.RoundOnce = s.RoundOnce || o.RoundOnce
	return s, s.Validate()
}

func (o Options) job(ctx context.Context, s settings.Settings) (job.Job, error) {
	if o.UniqueID != "" || o.Size != 0 {
		// torch's own start-up takes a WORLD_SIZE of 1 at its word, and passes it on.
		if identity, _ := env.Detect(job.LookupEnv); o.Size == 1 && identity.Launcher == "plain" && identity.Size == 1 {
			warn(s, identity.Warnings)
		}
		j, err := job.Stated(o.UniqueID, o.Rank, o.Size, s)
		if o.LocalSize > 0 {
			j.LocalSize, j.OneNode = o.LocalSize, o.LocalSize == o.Size
		}
		return j, err
	}
	identity, err := env.Detect(job.LookupEnv)
	if err != nil {
		return job.Job{}, err
	}
	warn(s, identity.Warnings)
	return job.Resolve(ctx, identity, s)
}

func warn(s settings.Settings, warnings []string) {
	for _, warning := range warnings {
		s.Logger(process.Stderr).Warn(warning)
	}
}

const (
	// standingFirst is how long a rank gives the standing daemons to find rank 0 before it also starts its own.
	standingFirst = time.Second
	standingPoll  = 100 * time.Millisecond
)

// join gets a place from the allocation's standing daemons or from this launch's own. Rank 0 chooses.
// The others apply to both, since only the daemons that have rank 0 can form the group.
func join(ctx context.Context, j job.Job, s settings.Settings) (*epoch, error) {
	request := attach.JoinRequest(j, s)
	standing := attach.StandingSocket(j, s)
	own := func(ctx context.Context) (*epoch, error) {
		conn, err := attach.Own(ctx, j, s, wire.Request{Join: &request})
		if err != nil {
			return nil, err
		}
		return newSession(conn, j, s).await(ctx)
	}
	if standing == "" {
		return own(ctx)
	}
	askStanding := func(ctx context.Context) *session {
		ctx, cancel := context.WithTimeout(ctx, s.DeadAfter)
		defer cancel()
		conn, _, err := attach.Ask(ctx, standing, wire.Request{Join: &request})
		if err != nil {
			return nil // absent, or not on all of this launch's nodes
		}
		return newSession(conn, j, s)
	}
	found := askStanding(ctx)
	switch {
	case j.Rank != 0:
		return race(ctx, found, askStanding, own)
	case found != nil:
		return found.await(ctx)
	}
	return own(ctx)
}

var errOutrun = errors.New("the group formed on other daemons")

// race applies to the standing daemons and, a little later, to this launch's own. The first to place the rank wins.
func race(ctx context.Context, found *session, ask func(context.Context) *session, own func(context.Context) (*epoch, error)) (*epoch, error) {
	ownCtx, stopOwn := context.WithCancelCause(ctx)
	defer stopOwn(nil)
	standingCtx, stopStanding := context.WithCancelCause(ctx)
	defer stopStanding(nil)

	var standingEpoch *epoch
	var standingErr error
	settled := make(chan struct{})
	go func(found *session) {
		defer close(settled)
		for found == nil && pause(standingCtx, standingPoll) {
			found = ask(standingCtx)
		}
		if found == nil {
			return
		}
		placed, err := found.await(standingCtx)
		standingEpoch = placed
		if found.led.Load() || err == nil {
			standingErr = err
			stopOwn(errOutrun)
		}
	}(found)

	if found != nil && (!pause(ownCtx, standingFirst) || found.led.Load()) {
		<-settled
		if standingEpoch == nil && standingErr == nil {
			return nil, context.Cause(ctx)
		}
		return standingEpoch, standingErr
	}
	placed, err := own(ownCtx)
	stopStanding(errOutrun)
	<-settled
	if placed == nil && (standingEpoch != nil || errors.Is(err, errOutrun)) {
		return standingEpoch, standingErr
	}
	return placed, err
}

// pause reports whether the context outlasted the time.
func pause(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return true
	case <-ctx.Done():
		return false
	}
}
