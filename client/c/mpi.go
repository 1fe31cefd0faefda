package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/ringd/ringd/client/internal/buffer"
	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/mpi"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/data/plan"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// These serve client/mpi, which stands in front of a program's MPI.

// watchedMPI is set once, before any other of these functions is called.
var watchedMPI *mpi.Watcher

//export goMPIOpen
func goMPIOpen(log *C.struct_mpi_log, job *C.struct_mpi_job) C.ringd_status_t {
	return guard(func() error {
		err := openMPI(log, job)
		if err != nil && job.rank == 0 {
			s, _ := settings.Load(os.LookupEnv) // bad ones are what err says
			s.Logger(process.Stderr).Warn("ringd leaves this job's MPI alone: " + err.Error())
		}
		return err
	})
}

func openMPI(log *C.struct_mpi_log, job *C.struct_mpi_job) error {
	id, err := detect()
	switch {
	case err != nil:
		return err
	case id.Launcher != "ringd":
		return errors.New("ringd run must come after the launcher, as in: mpirun ringd run --watch -- ./program")
	case id.Size != int(job.size) || id.Rank != int(job.rank):
		return fmt.Errorf("this is rank %d of %d in MPI_COMM_WORLD, but rank %d of %d to the launcher", job.rank, job.size, id.Rank, id.Size)
	}
	c, err := connect(context.Background(), comm.Options{})
	if err != nil {
		return err
	}
	s := c.Settings()
	reach := []byte{reachOf(s)}
	if err := c.Run(context.Background(), &engine.Spec{Kind: plan.AllReduce, DType: kernel.Uint8, Op: kernel.Min, In: buffer.Host(reach), Out: buffer.Host(reach)}); err != nil {
		return errors.Join(err, c.Close())
	}
	g := new(group)
	g.comm.Store(c)
	*(*uintptr)(unsafe.Pointer(&job.group)), job.reach = groups.add(g), uint32(reach[0])
	for rank, member := range c.Engine().Layout.Members {
		unsafe.Slice(job.nodes, job.size)[rank] = C.int(member.Node)
	}
	watchedMPI = mpi.Open(c, &mpiLog{shared: log}, job.reach == C.REACH_UNSURE)
	if job.rank == 0 {
		announceMPI(s, job.reach)
	}
	return nil
}

// reachOf leaves the calls between nodes to MPI where that may have a faster network than ringd, unless the user has chosen ringd's.
func reachOf(s settings.Settings) byte {
	// These take in the cards that ringd cannot use, such as EFA and Slingshot. The patterns are valid.
	cards, _ := filepath.Glob("/sys/class/infiniband/*")
	slingshot, _ := filepath.Glob("/dev/cxi*")
	switch {
	case C.has_loaded_fortran() != 0:
		return C.REACH_UNSURE
	case !s.ReplaceBackend:
		return C.REACH_NOTHING
	case s.Transport == "auto" && len(cards)+len(slingshot) > 0:
		return C.REACH_ONE_NODE
	}
	return C.REACH_ALL_NODES
}

func announceMPI(s settings.Settings, reach C.enum_mpi_reach) {
	switch reach {
	case C.REACH_UNSURE:
		announce(s, "ringd only looks on at this job's MPI, and only warns of a mismatch, since it may miss the calls that are made from Fortran")
	case C.REACH_NOTHING:
		s.Logger(process.Stderr).Info("ringd watches this job's MPI")
	case C.REACH_ONE_NODE:
		announce(s, "ringd carries this job's large collectives within a node in place of MPI; MPI keeps the others, since it has a fast network, unless you give --transport")
	default:
		announce(s, "ringd carries this job's large collectives in place of MPI")
	}
}

//export goMPIDrain
func goMPIDrain() C.ringd_status_t {
	return guard(func() error {
		watchedMPI.Drain()
		return nil
	})
}

//export goMPIExplain
func goMPIExplain() C.ringd_status_t {
	return guard(func() error {
		watchedMPI.Explain()
		return nil
	})
}

//export goMPIClose
func goMPIClose() C.ringd_status_t { return guard(watchedMPI.Close) }

// mpiLog is an mpi.Log.
type mpiLog struct {
	shared *C.struct_mpi_log
	// known keeps the signatures of the calls that come again, each at a place that follows from it.
	known [251]struct {
		call      C.struct_mpi_signature
		signature *mpi.Signature
	}
	event mpi.Event
}

func counter(shared *C.uint64_t) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(shared)) }

func (l *mpiLog) Drain(take func(*mpi.Event)) {
	C.move_handlers_to_signal_stack() // a program may install one at any time, and this comes before all of the watcher's work
	written := counter(&l.shared.written).Load()
	for n := counter(&l.shared.drained).Load(); n < written; n++ {
		take(l.read(&l.shared.events[n%C.LOG_EVENTS]))
	}
	counter(&l.shared.drained).Store(written)
}

func (l *mpiLog) Progress() (calls uint64, isInside bool) {
	return counter(&l.shared.calls).Load(), counter(&l.shared.is_inside).Load() != 0
}

func (l *mpiLog) Current() *mpi.Event { return l.read(new(l.shared.current)) }

func (l *mpiLog) MayLackCalls() bool { return C.has_loaded_fortran() != 0 }

// read returns an event that is valid until the next.
func (l *mpiLog) read(e *C.struct_mpi_event) *mpi.Event {
	to := &l.event
	to.Role, to.Handle, to.Parent, to.Call = mpi.Role(e.role), mpi.Handle(e.handle), mpi.Handle(e.parent), l.sign(&e.call)
	to.Site, to.IsNonBlocking = uintptr(e.site), e.is_non_blocking != 0
	to.To, to.From, to.SendTag, to.ReceiveTag = int(e.to), int(e.from), int(e.send_tag), int(e.receive_tag)
	to.Sides = mpi.Sides{}
	if s := e.sides; s != nil {
		to.Sides = mpi.Sides{Tag: int(s.tag), Local: readRanks(s.local, C.size_t(s.locals)), Remote: readRanks(s.remote, C.size_t(s.remotes))}
		C.free(unsafe.Pointer(s.local))
		C.free(unsafe.Pointer(s.remote))
		C.free(unsafe.Pointer(s))
	}
	return to
}

func (l *mpiLog) sign(call *C.struct_mpi_signature) *mpi.Signature {
	place := uintptr(unsafe.Pointer(call.name)) + uintptr(unsafe.Pointer(call._type)) + uintptr(unsafe.Pointer(call.op)) + uintptr(call.count) + uintptr(call.root)
	known := &l.known[place%uintptr(len(l.known))]
	if known.signature == nil || known.call != *call {
		known.call, known.signature = *call, mpi.Sign(wire.MPICall{Name: C.GoString(call.name), Count: uint64(call.count),
			Type: C.GoString(call._type), Op: C.GoString(call.op), Root: int(call.root)})
	}
	return known.signature
}

// Describe gives what addr2line takes. An address in mpi4py says nothing about the program.
func (l *mpiLog) Describe(site uintptr) string {
	found := C.site_of(C.uintptr_t(site))
	file := C.GoString(found.file)
	if found.file == nil || strings.Contains(file, "/mpi4py/") {
		return ""
	}
	program, _ := os.Executable() // the offset still helps
	return fmt.Sprintf("%s+%#x", filepath.Base(cmp.Or(file, program)), found.offset)
}
