package process

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Nothing here touches a file system other than /proc, so a file server that hangs holds nothing up.

// A sample is what /proc shows of one process's writing.
type sample struct {
	// passed counts the bytes of its write calls, also to pipes and sockets. dirtied counts those of the page cache, which
	// some file systems do not use.
	passed, dirtied uint64
	// files holds those that are open for writing, by path.
	files map[string]openFile
	// cpu is in hundredths of a second.
	cpu              uint64
	runs, awaitsDisk bool
}

type openFile struct {
	position uint64
	// isLog is true of a standard stream, of a file that is appended to, and of one with a log's name.
	isLog, isWriteOnly bool
}

var logName = regexp.MustCompile(`\.(log|out|err|csv|jsonl|lock|pid|wandb)$|^logs?($|[^a-z])|^metrics|tfevents`)

// IsLog reports whether a file's name suggests that it is written all the time, and is no part of a checkpoint.
func IsLog(path string) bool {
	return logName.MatchString(filepath.Base(path))
}

// Children may miss one while others exit.
func Children(pid int) (children []int) {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid)) // the pattern is sound
	for _, list := range lists {
		text, _ := os.ReadFile(list) // the thread may have ended
		for word := range strings.FieldsSeq(string(text)) {
			child, _ := strconv.Atoi(word) // all are numbers
			children = append(children, child)
		}
	}
	return children
}

// Family returns some processes and all their descendants.
func Family(pids ...int) []int {
	for i := 0; i < len(pids); i++ {
		pids = append(pids, Children(pids[i])...)
	}
	return pids
}

// takeSample reports false for a process that is stopped or has ended.
func takeSample(pid int) (sample, bool) {
	folder := fmt.Sprintf("/proc/%d/", pid)
	stat := statFields(folder + "stat")
	if stat == nil || stat[stateField][0] == 'T' || stat[stateField][0] == 'Z' {
		return sample{}, false
	}
	s := sample{passed: field(folder+"io", "wchar: "), dirtied: field(folder+"io", "write_bytes: "), files: map[string]openFile{}}
	s.cpu = cpuTicks(stat)
	s.runs = stat[stateField][0] == 'R'
	descriptors, _ := os.ReadDir(folder + "fd") // it has ended, or is another user's
	for _, entry := range descriptors {
		fd, _ := strconv.Atoi(entry.Name()) // all names are numbers
		switch path, _ := os.Readlink(folder + "fd/" + entry.Name()); {
		case strings.HasPrefix(path, "socket:") && pid == os.Getpid(): // /proc counts no send, and only its owner can ask a socket
			if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
				s.passed += info.Bytes_acked
			}
		case isStored(path):
			s.addFile(path, fd, folder+"fdinfo/"+entry.Name())
		}
	}
	return s, true
}

func isStored(path string) bool {
	isUnder := func(folder string) bool { return strings.HasPrefix(path, folder) }
	return isUnder("/") && !strings.HasSuffix(path, " (deleted)") && (isUnder("/dev/shm/") || !slices.ContainsFunc([]string{"/dev/", "/proc/", "/sys/"}, isUnder))
}

func (s *sample) addFile(path string, fd int, infoPath string) {
	var position, flags uint64
	info, _ := os.ReadFile(infoPath) // it may just have been closed
	if _, err := fmt.Sscanf(string(info), "pos: %d\nflags: %o", &position, &flags); err == nil && flags&unix.O_ACCMODE != unix.O_RDONLY {
		isLog := fd <= unix.Stderr || flags&unix.O_APPEND != 0 || IsLog(path) || s.files[path].isLog
		s.files[path] = openFile{position, isLog, flags&unix.O_ACCMODE == unix.O_WRONLY}
	}
}

// awaitsDisk reports whether a thread of the process is in uninterruptible sleep, as in fsync or in closing a file on NFS.
func awaitsDisk(pid int) bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", pid)) // the pattern is sound
	return slices.ContainsFunc(threads, func(path string) bool {
		stat := statFields(path)
		return stat != nil && stat[stateField][0] == 'D'
	})
}

// cpuTicks is in hundredths of a second.
func cpuTicks(stat [][]byte) uint64 {
	return fieldIn(stat[userTimeField], "") + fieldIn(stat[systemTimeField], "")
}

func statFields(path string) [][]byte {
	line, _ := os.ReadFile(path) // it may have ended
	if fields := splitStat(line); len(fields) > systemTimeField {
		return fields
	}
	return nil
}
