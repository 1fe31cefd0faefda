package gpu

import (
	"errors"
	"fmt"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/gpu/loader"
)

// ErrNoDriver is wrapped by Survey's error on a machine that has no NVIDIA driver.
var ErrNoDriver = errors.New("no driver")

// Surveyed is a GPU, and the visible ones whose memory it can map.
type Surveyed struct {
	Info
	Peers []UUID
}

// surveyor is the few driver calls that need no context. A CUdevice and a CUresult are both a C int.
type surveyor struct {
	start     func(flags uint32) int32
	count     func(count *int32) int32
	get       func(device *int32, ordinal int32) int32
	name      func(name *byte, size, device int32) int32
	uuid      func(id *UUID, device int32) int32
	canAccess func(can *int32, device, peer int32) int32
	errorName func(code int32, name **byte) int32
}

// Survey lists the visible GPUs as Devices does, but also in a program that was built without cgo.
// It starts the driver, and creates no context.
func Survey() ([]Surveyed, error) {
	driver, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoDriver, loader.NoDriver(err.Error()))
	}
	var s surveyor
	for name, function := range map[string]any{"cuInit": &s.start, "cuDeviceGetCount": &s.count, "cuDeviceGet": &s.get, "cuDeviceGetName": &s.name,
		"cuDeviceGetUuid_v2": &s.uuid, "cuDeviceCanAccessPeer": &s.canAccess, "cuGetErrorName": &s.errorName} {
		address, err := purego.Dlsym(driver, name)
		if err != nil {
			return nil, fmt.Errorf("libcuda.so.1 lacks %s. Ask for a driver that supports CUDA 12", name)
		}
		purego.RegisterFunc(function, address)
	}
	if err := loader.StartError(int(s.start(0)), s.describe); err != nil {
		return nil, err
	}
	all, code := s.list()
	if code != 0 {
		return nil, fmt.Errorf("the NVIDIA driver cannot list its devices: %s. Check nvidia-smi", s.describe(int(code)))
	}
	return all, nil
}

func (s *surveyor) list() (all []Surveyed, code int32) {
	var count int32
	code = s.count(&count)
	if code != 0 {
		return nil, code
	}
	all, devices := make([]Surveyed, count), make([]int32, count)
	for ordinal := range all {
		var name [256]byte
		code = s.get(&devices[ordinal], int32(ordinal))
		if code == 0 {
			code = max(s.name(&name[0], int32(len(name)-1), devices[ordinal]), s.uuid(&all[ordinal].UUID, devices[ordinal]))
		}
		if code != 0 {
			return nil, code
		}
		all[ordinal].Ordinal, all[ordinal].Name = ordinal, unix.ByteSliceToString(name[:])
	}
	for from := range all {
		for to := range all {
			if can := int32(0); from != to && s.canAccess(&can, devices[from], devices[to]) == 0 && can != 0 {
				all[from].Peers = append(all[from].Peers, all[to].UUID)
			}
		}
	}
	return all, 0
}

func (s *surveyor) describe(code int) string {
	var name *byte
	if s.errorName(int32(code), &name) != 0 {
		return fmt.Sprintf("CUDA error %d", code)
	}
	return unix.BytePtrToString(name)
}
