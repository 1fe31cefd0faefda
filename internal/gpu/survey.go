package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// ErrNoDriver is wrapped by the error of a machine that has no NVIDIA driver.
var ErrNoDriver = errors.New("cannot load the NVIDIA driver")

// Code is a CUresult. errors.As finds it in any error that came from the driver.
type Code int32

// The results of cuInit that have a remedy of their own.
const stubLibrary, noDevice Code = 34, 100

func (c Code) Error() string {
	var name, text *byte
	if l, err := openLibrary(); err != nil || l.errorName(c, &name) != 0 || l.errorText(c, &text) != 0 {
		return fmt.Sprintf("CUDA error %d", int32(c))
	}
	return fmt.Sprintf("%s (%s)", unix.BytePtrToString(name), unix.BytePtrToString(text))
}

// library is the few driver calls that need no context. They take no cgo, so that every build can list the GPUs.
// A CUdevice is a C int.
type library struct {
	handle               uintptr
	start                func(flags uint32) Code
	count                func(count *int32) Code
	get                  func(device *int32, ordinal int32) Code
	name                 func(name *byte, size, device int32) Code
	uuid                 func(id *UUID, device int32) Code
	canAccess            func(can *int32, device, peer int32) Code
	errorName, errorText func(code Code, text **byte) Code
}

// openLibrary never closes it, since the driver runs threads of its own.
var openLibrary = sync.OnceValues(func() (*library, error) {
	handle, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return nil, fmt.Errorf("%w (%w). Run on a GPU node, and give a container access to its GPUs", ErrNoDriver, err)
	}
	l := &library{handle: handle}
	// Only the second version of cuDeviceGetUuid tells MIG instances apart.
	for name, function := range map[string]any{"cuInit": &l.start, "cuDeviceGetCount": &l.count, "cuDeviceGet": &l.get, "cuDeviceGetName": &l.name,
		"cuDeviceGetUuid_v2": &l.uuid, "cuDeviceCanAccessPeer": &l.canAccess, "cuGetErrorName": &l.errorName, "cuGetErrorString": &l.errorText} {
		address, err := purego.Dlsym(handle, name)
		if err != nil {
			return nil, fmt.Errorf("libcuda.so.1 lacks %s. Ask for a driver that supports CUDA 12", name)
		}
		purego.RegisterFunc(function, address)
	}
	return l, nil
})

// list starts the driver, and describes the visible GPUs by ordinal. It creates no context.
func (l *library) list() ([]Info, error) {
	switch code := l.start(0); {
	case code == stubLibrary:
		return nil, errors.New("libcuda.so.1 is the toolkit's stub, not a driver. Take its stubs folder out of LD_LIBRARY_PATH")
	case code == noDevice:
		return nil, errors.New("the NVIDIA driver shows this process no device. Check CUDA_VISIBLE_DEVICES, and that the job asked for GPUs")
	case code != 0:
		return nil, fmt.Errorf("the NVIDIA driver did not start: %w. Check CUDA_VISIBLE_DEVICES and nvidia-smi", code)
	}
	var count int32
	if code := l.count(&count); code != 0 {
		return nil, fmt.Errorf("the NVIDIA driver cannot count its devices: %w. Check nvidia-smi", code)
	}
	all := make([]Info, count)
	for ordinal := range all {
		var name [256]byte
		info := &all[ordinal]
		code := l.get(&info.device, int32(ordinal))
		if code == 0 {
			code = cmp.Or(l.name(&name[0], int32(len(name)-1), info.device), l.uuid(&info.UUID, info.device))
		}
		if code != 0 {
			return nil, fmt.Errorf("the NVIDIA driver cannot identify GPU %d: %w. Check nvidia-smi", ordinal, code)
		}
		info.Ordinal, info.Name = ordinal, unix.ByteSliceToString(name[:])
	}
	return all, nil
}

// Surveyed is a GPU, and the visible ones whose memory it can map.
type Surveyed struct {
	Info
	Peers []UUID
}

// Survey lists the visible GPUs with their peers, in any build. It starts the driver, and creates no context.
func Survey() ([]Surveyed, error) {
	l, err := openLibrary()
	if err != nil {
		return nil, err
	}
	visible, err := l.list()
	all := make([]Surveyed, len(visible))
	for i, from := range visible {
		all[i].Info = from
		for _, to := range visible {
			if can := int32(0); from != to && l.canAccess(&can, from.device, to.device) == 0 && can != 0 {
				all[i].Peers = append(all[i].Peers, to.UUID)
			}
		}
	}
	return all, err
}
