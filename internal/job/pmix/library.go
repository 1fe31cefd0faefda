package pmix

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// These constants and layouts are those of pmix_common.h, from version 2 on, for 64-bit Linux.
const (
	typeString   = 3
	typeUint16   = 13
	typeUint32   = 14
	scopeGlobal  = 3
	rankWildcard = 1<<32 - 2

	soname = "libpmix.so.2"
)

type proc struct {
	namespace [256]byte
	rank      uint32
}

// stringValue is a pmix_value_t that holds a string. Its union is 24 bytes.
type stringValue struct {
	kind uint16
	text *byte
	_    [16]byte
}

type library struct {
	init        func(self *proc, infos unsafe.Pointer, count uintptr) int32
	put         func(scope uint8, key string, value *stringValue) int32
	commit      func() int32
	fence       func(procs *proc, procCount uintptr, infos unsafe.Pointer, infoCount uintptr) int32
	get         func(owner *proc, key string, infos unsafe.Pointer, count uintptr, found **stringValue) int32
	finalize    func(infos unsafe.Pointer, count uintptr) int32
	errorString func(status int32) string
	free        func(unsafe.Pointer)
}

// ErrNoLibrary is usual where Open MPI was built with a PMIx of its own.
var ErrNoLibrary = errors.New("there is no PMIx library")

func load() (*library, error) {
	handle, err := open()
	if err != nil {
		return nil, fmt.Errorf("%w (%w): add the folder of the launcher's %s to LD_LIBRARY_PATH, or set MASTER_ADDR or --join", ErrNoLibrary, err, soname)
	}
	lib := new(library)
	for name, function := range map[string]any{
		"PMIx_Init": &lib.init, "PMIx_Put": &lib.put, "PMIx_Commit": &lib.commit, "PMIx_Fence": &lib.fence,
		"PMIx_Get": &lib.get, "PMIx_Finalize": &lib.finalize, "PMIx_Error_string": &lib.errorString, "free": &lib.free,
	} {
		address, err := purego.Dlsym(handle, name)
		if err != nil {
			return nil, fmt.Errorf("%s lacks %s: %w", soname, name, err)
		}
		purego.RegisterFunc(function, address)
	}
	return lib, nil
}

// open prefers the copy that an MPI library has loaded, then the launcher's own, then the system's.
// The library's plug-ins need its symbols to be global.
func open() (uintptr, error) {
	const mode, onlyIfLoaded = purego.RTLD_NOW | purego.RTLD_GLOBAL, 4
	if handle, err := purego.Dlopen(soname, mode|onlyIfLoaded); err == nil {
		return handle, nil
	}
	if folder := os.Getenv("OMPI_LIBDIR_LOC"); filepath.IsAbs(folder) {
		if handle, err := purego.Dlopen(filepath.Join(folder, soname), mode); err == nil {
			return handle, nil
		}
	}
	return purego.Dlopen(soname, mode)
}

// takeString copies and frees what PMIx_Get allocated.
func (lib *library) takeString(found *stringValue) (string, error) {
	if found == nil || found.kind != typeString {
		return "", errors.New("PMIx_Get: rank 0 published something that is no string")
	}
	text := unix.BytePtrToString(found.text)
	lib.free(unsafe.Pointer(found.text))
	lib.free(unsafe.Pointer(found))
	return text, nil
}

// takeNumber is takeString for a number, which stands where the text would.
func (lib *library) takeNumber(found *stringValue) (int, error) {
	if found == nil {
		return 0, errors.New("PMIx_Get: no value")
	}
	defer lib.free(unsafe.Pointer(found))
	switch found.kind {
	case typeUint16:
		return int(*(*uint16)(unsafe.Pointer(&found.text))), nil
	case typeUint32:
		return int(*(*uint32)(unsafe.Pointer(&found.text))), nil
	}
	return 0, fmt.Errorf("PMIx_Get: a value of type %d, in place of a number", found.kind)
}
