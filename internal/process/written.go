package process

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// BytesWritten changes while this process or a child of it writes, or while it sends over TCP.
func BytesWritten() uint64 {
	total := writtenBy("self")
	lists, _ := filepath.Glob("/proc/self/task/*/children") // the pattern is sound
	for _, list := range lists {
		children, _ := os.ReadFile(list) // the thread may have ended
		for child := range strings.FieldsSeq(string(children)) {
			total += writtenBy(child)
		}
	}
	descriptors, _ := os.ReadDir("/proc/self/fd") // without /proc, nothing counts
	for _, entry := range descriptors {
		fd, _ := strconv.Atoi(entry.Name()) // all names are numbers
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			total += info.Bytes_acked
		}
	}
	return total
}

// writtenBy counts whole calls, also to memory file systems, and the pages of a call that has yet to return.
func writtenBy(pid string) uint64 {
	path := filepath.Join("/proc", pid, "io")
	return field(path, "wchar: ") + field(path, "write_bytes: ")
}
