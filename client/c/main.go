// Command c is built as libringd.so, by the build script beside it. ringd.h describes its API.
package main

// #include "bridge.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime/debug"
	"unsafe"

	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

func main() {}

func init() { C.restore_file_limit() }

var (
	errInProgress = errors.New("in progress")
	errPanic      = errors.New("a bug in ringd")

	causes = map[wire.Cause]C.ringd_cause_t{
		wire.Mismatch: C.RINGD_CAUSE_MISMATCH, wire.RankLost: C.RINGD_CAUSE_RANK_LOST, wire.NodeLost: C.RINGD_CAUSE_NODE_LOST,
		wire.LinkBroken: C.RINGD_CAUSE_LINK_BROKEN, wire.Aborted: C.RINGD_CAUSE_ABORTED, wire.Timeout: C.RINGD_CAUSE_TIMEOUT,
		wire.Canceled: C.RINGD_CAUSE_CANCELED, wire.Regroup: C.RINGD_CAUSE_REGROUP, wire.Excluded: C.RINGD_CAUSE_EXCLUDED,
		wire.Corrupt: C.RINGD_CAUSE_CORRUPT, wire.DeviceError: C.RINGD_CAUSE_DEVICE, wire.Exhausted: C.RINGD_CAUSE_EXHAUSTED,
	}
)

// guard runs the body of an exported function, and records its error for the calling thread.
func guard(body func() error) C.ringd_status_t {
	err := catching(body)
	if err == nil {
		return C.RINGD_SUCCESS
	}
	if errors.Is(err, errInProgress) {
		return C.RINGD_IN_PROGRESS
	}
	return record(err)
}

// catching turns a panic, which would abort the host, into an error.
func catching(body func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%w: %v\n%s", errPanic, cause, debug.Stack())
		}
	}()
	return body()
}

func record(err error) C.ringd_status_t {
	var described C.ringd_error_t
	fault, isFault := errors.AsType[*wire.Fault](err)
	switch {
	case isFault:
		described.status = C.RINGD_ERROR_FAULT
	case errors.Is(err, errs.ErrInvalid):
		described.status = C.RINGD_ERROR_INVALID
	case errors.Is(err, errs.ErrClosed):
		described.status = C.RINGD_ERROR_CLOSED
	case errors.Is(err, errPanic):
		described.status = C.RINGD_ERROR_INTERNAL
	default:
		described.status = C.RINGD_ERROR_SYSTEM
	}
	if !isFault {
		fault = new(wire.Fault)
	}
	described.cause = causes[fault.Cause]
	for field, text := range map[**C.char]string{&described.message: err.Error(), &described.cause_name: string(fault.Cause),
		&described.host: fault.Host, &described.reason: fault.Reason} {
		*field = C.CString(text)
		defer C.free(unsafe.Pointer(*field))
	}
	if count := C.size_t(len(fault.Ranks)); count > 0 {
		described.ranks = (*C.int)(C.malloc(count * C.sizeof_int))
		defer C.free(unsafe.Pointer(described.ranks))
		rankList{described.ranks, count, &described.rank_count}.fill(fault.Ranks)
	}
	C.record_error(&described)
	return described.status
}

//export goFinalize
func goFinalize() {
	goExitIfMismatched()
	if err := catching(job.Finalize); err != nil {
		_, _ = fmt.Fprintln(process.Stderr, "ringd:", err) // there is nowhere else to say it
	}
}
