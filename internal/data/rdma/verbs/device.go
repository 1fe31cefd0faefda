package verbs

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/data/rdma"
)

// device implements rdma.Device. What destroys something fails only while that is in use, so no result of those is looked at.
type device struct {
	*library
	context *context
	domain  uintptr
	events  *channel
	// armed holds the completion queues whose event has yet to be taken.
	armed map[uintptr]bool
}

// Open makes a protection domain on the device with a name.
func Open(name string) (rdma.Device, error) {
	l, err := load()
	if err != nil {
		return nil, err
	}
	d := &device{library: l, armed: map[uintptr]bool{}}
	d.context, err = l.context(name)
	if err != nil {
		return nil, err
	}
	if err := l.try("ibv_alloc_pd", func() bool { d.domain = l.allocateDomain(d.context); return d.domain != 0 }); err != nil {
		l.forget(name)
		return nil, err
	}
	if err := l.try("ibv_create_comp_channel", func() bool { d.events = l.createChannel(d.context); return d.events != nil }); err != nil {
		l.freeDomain(d.domain)
		return nil, err
	}
	if err := unix.SetNonblock(d.Fd(), true); err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

func (d *device) Register(memory []byte, peerWrites bool) (rdma.Region, error) {
	// Only a completion says that data has arrived, so the bus may reorder the data itself.
	access := uint32(accessRelaxedOrdering)
	if peerWrites {
		access |= accessLocalWrite | accessRemoteWrite
	}
	var region *memoryRegion
	start := unsafe.Pointer(unsafe.SliceData(memory))
	if err := d.pin("ibv_reg_mr", func() bool {
		region = d.register(d.domain, start, uintptr(len(memory)), uintptr(start), access)
		return region != nil
	}); err != nil {
		return rdma.Region{}, err
	}
	return rdma.Region{LocalKey: region.localKey, RemoteKey: region.remoteKey, Close: func() { d.deregister(region) }}, nil
}

func (d *device) Fd() int { return int(d.events.fd) }

func (d *device) Drain() {
	var cq, user uintptr
	for d.getEvent(d.events, &cq, &user) == 0 {
		d.acknowledge(cq, 1)
		delete(d.armed, cq)
	}
}

func (d *device) Close() {
	d.destroyChannel(d.events)
	d.freeDomain(d.domain)
}
