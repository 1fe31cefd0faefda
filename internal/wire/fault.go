package wire

import (
	"math"
	"slices"
	"time"
)

// Cause is the kind of a fault.
type Cause string

// The causes appear in status output and in the client APIs, so their spelling is fixed.
const (
	Mismatch   Cause = "mismatch"
	RankLost   Cause = "rank-lost"
	NodeLost   Cause = "node-lost"
	LinkBroken Cause = "link-broken"
	Aborted    Cause = "aborted"
	Timeout    Cause = "timeout"
	Canceled   Cause = "canceled"
	// Regroup is a rank's call to Recover in an epoch that had no other fault.
	Regroup Cause = "regroup"
	// Excluded means that this rank cannot be part of a next epoch.
	Excluded    Cause = "excluded"
	Corrupt     Cause = "corrupt"
	DeviceError Cause = "device"
	// Exhausted means that a rank or a daemon has run into a limit, such as that on descriptors.
	Exhausted Cause = "exhausted"
)

// Uncounted is the Made of a rank that makes calls which ringd cannot see.
const Uncounted = math.MaxUint64

// Fault is why an epoch ended.
type Fault struct {
	Cause Cause `msgpack:"cause" json:"cause"`
	// Ranks holds the ids of the ranks at fault, if any are.
	Ranks   []int  `msgpack:"ranks" json:"ranks"`
	Host    string `msgpack:"host" json:"host"`
	Reason  string `msgpack:"reason" json:"reason,omitempty"`
	Message string `msgpack:"message" json:"message"`
	// From is the first collective that fails. Earlier ones need nothing more from the culprit, and finish.
	From uint64 `msgpack:"from" json:"-"`
	// Latent marks a rank's departure, which ends nothing until a call needs that rank.
	Latent bool `msgpack:"latent" json:"-"`
	// Goodbye marks that of one which had closed the group, or exited with 0.
	Goodbye bool `msgpack:"goodbye" json:"-"`
	// Made counts the collectives that the departed rank had given to a watched backend. It may have done its part in those.
	Made uint64 `msgpack:"made" json:"-"`
	// AbortedAfter is how long it had waited there for late ranks, if it then died as a watchdog would end it.
	AbortedAfter time.Duration `msgpack:"aborted_after" json:"-"`
	// Silent marks a node of which nothing is known, as against one whose daemon is known to be gone.
	Silent bool `msgpack:"silent" json:"-"`
	// Local is the context's error, on the rank whose context ended.
	Local error `msgpack:"-" json:"-"`
}

func (f *Fault) Error() string { return f.Message }

// Unwrap returns Local.
func (f *Fault) Unwrap() error { return f.Local }

// Clean bounds a fault from outside, and makes its text safe to print.
func (f *Fault) Clean() {
	f.Cause, f.Host = Cause(Printable(string(f.Cause))), Printable(f.Host)
	f.Reason, f.Message = Printable(f.Reason), Printable(f.Message)
}

// Faults lists an epoch's faults in the order that they became known.
type Faults []Fault

// Limit is the first collective that fails.
func (faults Faults) Limit() uint64 {
	limit := uint64(math.MaxUint64)
	for _, fault := range faults {
		limit = min(limit, fault.From)
	}
	return limit
}

// Stopping returns the first cause of a collective's failure, or nil.
func (faults Faults) Stopping(seq uint64) *Fault {
	return faults.first(func(fault Fault) bool { return fault.From <= seq })
}

// Ending returns the first fault that has ended the epoch, or nil.
func (faults Faults) Ending() *Fault {
	return faults.first(func(fault Fault) bool { return !fault.Latent })
}

// First returns the first fault, a latent one too, or nil.
func (faults Faults) First() *Fault { return faults.Stopping(math.MaxUint64) }

// Blaming returns the first fault that names a rank, or nil.
func (faults Faults) Blaming(id int) *Fault {
	return faults.first(func(fault Fault) bool { return slices.Contains(fault.Ranks, id) })
}

// IsCrash reports whether a rank has given up, or has ended without a goodbye.
func IsCrash(f Fault) bool { return f.Cause == Aborted || (f.Cause == RankLost && !f.Goodbye) }

// Adds reports whether a fault would stop anything that the known ones do not. A program may outlive a timeout, so
// the first crash after one is news too.
func (faults Faults) Adds(fault *Fault) bool {
	ending := faults.Ending()
	if ending != nil && ending.Cause == Timeout && IsCrash(*fault) && !slices.ContainsFunc(faults, IsCrash) {
		return true
	}
	return fault.From < faults.Limit() || (!fault.Latent && ending == nil)
}

func (faults Faults) first(match func(Fault) bool) *Fault {
	if index := slices.IndexFunc(faults, match); index >= 0 {
		found := faults[index]
		return &found
	}
	return nil
}
