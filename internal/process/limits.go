package process

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Shortage is a resource that has run out. Its text completes a sentence about the process that wanted more.
type Shortage struct {
	Resource, Limit string
	Err             error
}

func (s *Shortage) Error() string { return fmt.Sprintf("has run out of %s (%s)", s.Resource, s.Limit) }

func (s *Shortage) Unwrap() error { return s.Err }

// ShortageOf names the limit behind an error of this process, or returns nil if the error has another cause.
func ShortageOf(err error) *Shortage {
	if known, ok := errors.AsType[*Shortage](err); ok {
		return known
	}
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.EMFILE, unix.ETOOMANYREFS:
		return &Shortage{"descriptors", fmt.Sprint("ulimit -n is ", limit(unix.RLIMIT_NOFILE)), err}
	case unix.ENFILE:
		return &Shortage{"descriptors", fmt.Sprint("the node's fs.file-max is ", number("/proc/sys/fs/file-max")), err}
	case unix.EFBIG:
		return &Shortage{"room in shared memory", fmt.Sprintf("ulimit -f is %d KiB", LargestFile()>>10), err}
	case unix.ENOMEM, unix.ENOBUFS:
		return memoryShortage(err)
	}
	return nil
}

func memoryShortage(err error) *Shortage {
	// A mapping may take more than one entry.
	const slack = 8
	maps, _ := os.ReadFile("/proc/self/maps") // without /proc this limit goes unnamed
	if most := number("/proc/sys/vm/max_map_count"); most > 0 && uint64(bytes.Count(maps, []byte("\n"))+slack) >= most {
		return &Shortage{"memory mappings", fmt.Sprint("vm.max_map_count is ", most), err}
	}
	if most := limit(unix.RLIMIT_AS); most != unix.RLIM_INFINITY {
		return &Shortage{"address space", fmt.Sprintf("ulimit -v is %d KiB, and %d are in use", most>>10, addressSpace()>>10), err}
	}
	return &Shortage{"memory", "the kernel has refused more", err}
}

// SpareDescriptor returns a descriptor that only holds a place, or else why the process can open no more.
func SpareDescriptor() (int, *Shortage) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	return fd, ShortageOf(err)
}

// LargestFile is ulimit -f in bytes, which also bounds shared memory.
func LargestFile() int64 { return int64(min(limit(unix.RLIMIT_FSIZE), math.MaxInt64)) }

func limit(resource int) uint64 {
	found := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(resource, &found) // it fails only for a bad argument
	return found.Cur
}

func addressSpace() uint64 { return field("/proc/self/status", "VmSize:") << 10 }

// number reads a file of the kernel that holds one number. It returns zero for anything else, such as "max".
func number(path string) uint64 { return field(path, "") }

// field reads the number after a line's name.
func field(path, name string) uint64 {
	text, _ := os.ReadFile(path) // a kernel that lacks the file says nothing
	return fieldIn(text, name)
}

func fieldIn(text []byte, name string) uint64 {
	for line := range strings.Lines(string(text)) {
		if rest, found := strings.CutPrefix(line, name); found {
			digits, _, _ := strings.Cut(strings.Join(strings.Fields(rest), " "), " ")
			value, _ := strconv.ParseUint(digits, 10, 64)
			return value
		}
	}
	return 0
}
