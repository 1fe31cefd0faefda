// Package verbs is rdma's Device on libibverbs, which it loads on first need and without cgo.
package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/rdma"
)

const soname = "libibverbs.so.1"

type library struct {
	listDevices      func(count *int32) *uintptr
	freeDevices      func(list *uintptr)
	deviceName       func(device uintptr) string
	openDevice       func(device uintptr) *context
	queryPort        func(c *context, port uint8, found *portAttributes) int32
	allocateDomain   func(*context) uintptr
	freeDomain       func(uintptr) int32
	register         func(domain uintptr, memory unsafe.Pointer, bytes, seenAt uintptr, access uint32) *memoryRegion
	deregister       func(*memoryRegion) int32
	createChannel    func(*context) *channel
	destroyChannel   func(*channel) int32
	createCQ         func(c *context, entries int32, user uintptr, events *channel, vector int32) uintptr
	destroyCQ        func(uintptr) int32
	getEvent         func(events *channel, cq, user *uintptr) int32
	acknowledge      func(cq uintptr, events uint32)
	createQueuePair  func(domain uintptr, wanted *initAttributes) *queuePairHead
	modifyQueuePair  func(qp *queuePairHead, wanted *attributes, mask int32) int32
	destroyQueuePair func(*queuePairHead) int32
	statusText       func(status uint32) string
	prepareFork      func() int32
	errno            func() *int32

	// mu guards contexts, which stay open for the life of the process.
	mu       sync.Mutex
	contexts map[string]*context
}

var load = sync.OnceValues(func() (*library, error) {
	handle, err := purego.Dlopen(soname, purego.RTLD_NOW)
	if err != nil {
		return nil, rdma.Lack(fmt.Sprintf("cannot load the library of rdma-core (%v)", err))
	}
	l := &library{contexts: map[string]*context{}}
	for name, function := range map[string]any{
		"ibv_get_device_list": &l.listDevices, "ibv_free_device_list": &l.freeDevices, "ibv_get_device_name": &l.deviceName,
		"ibv_open_device": &l.openDevice, "ibv_query_port": &l.queryPort, "ibv_alloc_pd": &l.allocateDomain, "ibv_dealloc_pd": &l.freeDomain,
		"ibv_reg_mr_iova2": &l.register, "ibv_dereg_mr": &l.deregister, "ibv_create_comp_channel": &l.createChannel,
		"ibv_destroy_comp_channel": &l.destroyChannel, "ibv_create_cq": &l.createCQ, "ibv_destroy_cq": &l.destroyCQ,
		"ibv_get_cq_event": &l.getEvent, "ibv_ack_cq_events": &l.acknowledge, "ibv_create_qp": &l.createQueuePair,
		"ibv_modify_qp": &l.modifyQueuePair, "ibv_destroy_qp": &l.destroyQueuePair, "ibv_wc_status_str": &l.statusText,
		"ibv_fork_init": &l.prepareFork, "__errno_location": &l.errno,
	} {
		address, err := purego.Dlsym(handle, name)
		if err != nil {
			return nil, rdma.Lack(fmt.Sprintf("has a %s without %s, so older than rdma-core 28", soname, name))
		}
		purego.RegisterFunc(function, address)
	}
	// Data loaders fork. This does nothing from Linux 5.13 on, and fails only if the host has used verbs without it.
	l.prepareFork()
	return l, nil
})

// try runs a call that reports a failure through errno.
func (l *library) try(name string, call func() (ok bool)) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	errno := l.errno()
	*errno = 0
	if call() {
		return nil
	}
	return fmt.Errorf("%s: %w", name, cmp.Or(unix.Errno(*errno), unix.EINVAL))
}

// failure is the error of a call that returns its errno.
func failure(name string, result int32) error {
	if result == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", name, unix.Errno(max(result, -result)))
}

func (l *library) context(name string) (*context, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if opened := l.contexts[name]; opened != nil {
		return opened, nil
	}
	var count int32
	var list *uintptr
	if err := l.try("ibv_get_device_list", func() bool { list = l.listDevices(&count); return list != nil }); err != nil {
		return nil, rdma.Lack(fmt.Sprintf("cannot list its RDMA devices (%v); is the module ib_uverbs loaded?", err))
	}
	defer l.freeDevices(list)
	for _, device := range unsafe.Slice(list, count) {
		if l.deviceName(device) == name {
			err := l.try("ibv_open_device", func() bool { l.contexts[name] = l.openDevice(device); return l.contexts[name] != nil })
			return l.contexts[name], err
		}
	}
	return nil, fmt.Errorf("%s does not list the device; it needs /dev/infiniband, and the card's provider (ibverbs-providers)", soname)
}

// forget has a device opened anew, as it must be after a reset of the card. Others may still use the old context.
func (l *library) forget(name string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.contexts, name)
}

// pinning serializes the changes of the limit.
var pinning sync.Mutex

// pin runs a call that locks memory. Launchers often pass on a low soft limit, so that is raised, and then put back.
func (l *library) pin(name string, call func() bool) error {
	pinning.Lock()
	defer pinning.Unlock()
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // it fails only for a bad argument
	if limit.Cur < limit.Max && unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit.Max, Max: limit.Max}) == nil {
		defer func() { _ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit) }() // lowering cannot fail
	}
	err := l.try(name, call)
	if limit.Max != unix.RLIM_INFINITY && (errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM)) {
		return rdma.Lack(fmt.Sprintf("may lock too little memory (ulimit -l is %d KiB at most); have it set to unlimited", limit.Max>>10))
	}
	return err
}
