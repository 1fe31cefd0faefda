//go:build cuda

package gpu

import (
	"fmt"
	"os"
	"sync"
	"unsafe"
)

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

// Pin lets the GPU reach host with no help from the CPU. A Load or Store of any other memory is slower, and blocks.
// It must be a writable mapping outside the Go heap that starts on a page, and stay mapped until Close.
// Several Devices may pin the very same range.
func (d *Device) Pin(host []byte) error {
	return d.do("pin host memory", func() error {
		span := rangeOf(host)
		if len(host) == 0 || span.start%uintptr(os.Getpagesize()) != 0 {
			return fmt.Errorf("%d bytes at %#x are not a mapping that starts on a page", len(host), span.start)
		}
		registered.Lock()
		defer registered.Unlock()
		if registered.users[span] == 0 {
			if err := registerHost(host); err != nil {
				return fmt.Errorf("%d bytes: %w", len(host), err)
			}
		}
		registered.users[span]++
		d.pins = append(d.pins, host)
		return nil
	})
}

func unpin(host []byte) error {
	span := rangeOf(host)
	registered.Lock()
	defer registered.Unlock()
	registered.users[span]--
	if registered.users[span] > 0 {
		return nil
	}
	delete(registered.users, span)
	return unregisterHost(host)
}
