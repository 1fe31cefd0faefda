// Package shm lays out the memory that a node's ranks and daemon share, and lets them wait on it.
//
// Anything read from it may have been scribbled on: callers copy a value out, then check the copy.
package shm

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/process"
)

// Create makes an anonymous file that nobody can resize, so that no mapping of it can fault. Its pages
// cost nothing until they are touched, and vanish with the last process that holds them.
func Create(name string, size int64) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("create shared memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), name)
	err = file.Truncate(size)
	if err == nil {
		_, err = unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("size shared memory: %w", err)
	}
	return file, nil
}

// Map maps a range of a shared file, which must lie inside it.
func Map(file *os.File, offset int64, size int, protection int) ([]byte, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if largest := process.LargestFile(); offset >= 0 && int64(size) > largest-offset {
		return nil, unix.EFBIG
	}
	if offset < 0 || size <= 0 || int64(size) > info.Size()-offset {
		return nil, fmt.Errorf("%d bytes at offset %d lie outside %s", size, offset, file.Name())
	}
	memory, err := unix.Mmap(int(file.Fd()), offset, size, protection, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes of shared memory: %w", size, err)
	}
	return memory, nil
}

// Discard gives a range's pages back to the system. It reads as zeros afterwards.
func Discard(file *os.File, offset, size int64) error {
	return unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, size)
}

// Discarded reports whether a range holds no pages.
func Discarded(file *os.File, offset, size int64) bool {
	data, err := unix.Seek(int(file.Fd()), offset, unix.SEEK_DATA)
	return errors.Is(err, unix.ENXIO) || (err == nil && data >= offset+size)
}

// The heap is one sparse file per job and node, in which each process allocates from a range of its own.
const (
	HeapRangeBytes = 1 << 48
	HeapRanges     = 1 << 14
)

// MaxHoldBytes bounds the result that an elastic group holds behind its window.
const MaxHoldBytes = 1 << 40
