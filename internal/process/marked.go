package process

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
)

// SignalMarked signals each process that was started with the given NAME=value, and reports whether there was one. That finds a
// rank's descendants, also orphans and those in sessions of their own.
func SignalMarked(entry string, signal syscall.Signal) (found bool) {
	paths, _ := filepath.Glob("/proc/[0-9]*/environ") // the pattern is valid
	for _, path := range paths {
		environ, _ := os.ReadFile(path) // it is another user's, or has ended
		if pid, err := strconv.Atoi(filepath.Base(filepath.Dir(path))); err == nil && bytes.Contains(environ, []byte(entry+"\x00")) {
			found = syscall.Kill(pid, signal) == nil || found
		}
	}
	return found
}
