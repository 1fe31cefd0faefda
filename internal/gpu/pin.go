//go:build cuda

package gpu

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A pin is a range of host memory that the GPU can reach with no help from the CPU. A copy to any
// other memory blocks until the stream gets to it, so Load and Store refuse that unless it has been allowed.
type pin struct {
	host  []byte
	owned bool // we mapped it
	// refused is set for memory that the driver would not pin.
	refused bool
}

type hostRange struct{ start, end uintptr }

func rangeOf(host []byte) hostRange {
	start := uintptr(unsafe.Pointer(unsafe.SliceData(host)))
	return hostRange{start, start + uintptr(len(host))}
}

// The driver registers a range once per process, however many Devices use it.
var registered = struct {
	sync.Mutex
	users map[hostRange]int
}{users: map[hostRange]int{}}

// Pin opens host to Load and Store. It must be a writable mapping outside the Go heap that starts
// on a page, and stay mapped until Unpin or Close. Several Devices may pin the very same range.
func (d *Device) Pin(host []byte) error {
	return d.do("pin host memory", func() error { return d.addPin(pin{host: host}) })
}

// AllowUnpinned stands in for a Pin that has failed. Copies of that memory are slower, and block.
func (d *Device) AllowUnpinned(host []byte) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.pins = append(d.pins, pin{host: host, refused: true})
}

// AllocHost returns private pinned memory, which lasts until Unpin or Close.
func (d *Device) AllocHost(size int) (host []byte, err error) {
	err = d.do("allocate pinned host memory", func() error {
		mapped, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
		if err != nil {
			return fmt.Errorf("%d bytes: %w", size, err)
		}
		if err := d.addPin(pin{host: mapped, owned: true}); err != nil {
			return errors.Join(explain(err), unix.Munmap(mapped))
		}
		host = mapped
		return nil
	})
	return host, err
}

// Unpin undoes one Pin or AllocHost. All copies of the range must have finished.
func (d *Device) Unpin(host []byte) error {
	return d.do("unpin host memory", func() error {
		i := slices.IndexFunc(d.pins, func(p pin) bool { return rangeOf(p.host) == rangeOf(host) })
		if i < 0 {
			return errors.New("the range was not pinned here")
		}
		gone := d.pins[i]
		d.pins = slices.Delete(d.pins, i, i+1)
		return gone.release()
	})
}

func (d *Device) addPin(p pin) error {
	span := rangeOf(p.host)
	if len(p.host) == 0 || span.start%uintptr(os.Getpagesize()) != 0 {
		return fmt.Errorf("%d bytes at %#x are not a mapping that starts on a page", len(p.host), span.start)
	}
	registered.Lock()
	defer registered.Unlock()
	if registered.users[span] == 0 {
		if err := registerHost(p.host); err != nil {
			return fmt.Errorf("%d bytes: %w", len(p.host), err)
		}
	}
	registered.users[span]++
	d.pins = append(d.pins, p)
	return nil
}

func (p pin) release() (err error) {
	if p.refused {
		return nil
	}
	span := rangeOf(p.host)
	registered.Lock()
	defer registered.Unlock()
	registered.users[span]--
	if registered.users[span] == 0 {
		delete(registered.users, span)
		err = unregisterHost(p.host)
	}
	if p.owned {
		err = errors.Join(err, unix.Munmap(p.host))
	}
	return err
}

func (d *Device) checkPinned(host []byte) error {
	span := rangeOf(host)
	for _, p := range d.pins {
		if pinned := rangeOf(p.host); pinned.start <= span.start && span.end <= pinned.end {
			return nil
		}
	}
	return fmt.Errorf("%d bytes at %#x are not within one pinned range", len(host), span.start)
}
