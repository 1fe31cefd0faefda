package main

// #include "bridge.h"
import "C"

import (
	"errors"
	"os"
	"strings"
	"unsafe"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/errs"
	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/gpu/gpubind"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/settings"
)

// syncEnviron brings in what the host has changed, since Go reads the environment only when the process starts.
func syncEnviron() error {
	host := map[string]string{}
	for entry := C.current_environ(); entry != nil && *entry != nil; entry = (**C.char)(unsafe.Add(unsafe.Pointer(entry), unsafe.Sizeof(entry))) {
		name, value, ok := strings.Cut(C.GoString(*entry), "=")
		if _, repeated := host[name]; ok && name != "" && !repeated {
			host[name] = value
		}
	}
	var err error
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if _, kept := host[name]; !kept && name != "" {
			err = errors.Join(err, os.Unsetenv(name))
		}
	}
	for name, value := range host {
		if old, had := os.LookupEnv(name); !had || old != value {
			err = errors.Join(err, os.Setenv(name, value))
		}
	}
	return err
}

func detect() (env.Identity, error) {
	if err := syncEnviron(); err != nil {
		return env.Identity{}, err
	}
	return env.Detect(job.LookupEnv)
}

// putText stores as much of a text as fits before a NUL.
func putText(room []C.char, text string) {
	clear(room)
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&room[0])), len(room)-1), text)
}

//export goIdentity
func goIdentity(out *C.ringd_identity_t) C.ringd_status_t {
	return guard(func() error {
		if out == nil {
			return missing("identity", "the struct")
		}
		room, err := sizedBytes("ringd_identity_t", out)
		if err != nil {
			return err
		}
		id, err := detect()
		if err != nil {
			return err
		}
		full := C.ringd_identity_t{struct_size: out.struct_size, rank: C.int(id.Rank), size: C.int(id.Size),
			local_rank: C.int(id.LocalRank), local_size: C.int(id.LocalSize)}
		putText(full.launcher[:], id.Launcher)
		copy(room, unsafe.Slice((*byte)(unsafe.Pointer(&full)), unsafe.Sizeof(full)))
		return nil
	})
}

//export goPickDevice
func goPickDevice(localRank, count C.int, list *C.char, ordinal *C.int) C.ringd_status_t {
	return guard(func() error {
		if ordinal == nil {
			return missing("pick-device", "ordinal")
		}
		id, err := detect()
		if err != nil {
			return err
		}
		if localRank >= 0 {
			id.LocalRank = int(localRank)
		}
		s, err := settings.Load(os.LookupEnv)
		if err != nil {
			return err
		}
		if list != nil {
			s.Devices = C.GoString(list)
		}
		device, err := gpubind.Pick(id.LocalRank, os.LookupEnv, max(int(count), gpubind.Uncounted), s.Devices)
		if err != nil {
			return errs.Invalid("pick-device", "%v", err)
		}
		*ordinal = C.int(device.Ordinal)
		return nil
	})
}

//export goUniqueID
func goUniqueID(out *C.ringd_unique_id_t) C.ringd_status_t {
	return guard(func() error {
		if out == nil {
			return missing("unique-id", "id")
		}
		if err := syncEnviron(); err != nil {
			return err
		}
		id, err := comm.NewUniqueID()
		putText(out.text[:], id)
		return err
	})
}
