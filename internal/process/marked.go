package process

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
)

// SignalMarked signals each process that was started with the given NAME=value, which a rank's descendants inherit. It is the daemon's
// last resort for a rank whose ringd run is frozen or has been killed, and so no longer keeps track of them.
func SignalMarked(entry string, signal syscall.Signal) {
	paths, _ := filepath.Glob("/proc/[0-9]*/environ") // the pattern is valid
	for _, path := range paths {
		environ, _ := os.ReadFile(path) // it is another user's, or has ended
		if pid, err := strconv.Atoi(filepath.Base(filepath.Dir(path))); err == nil && bytes.Contains(environ, []byte(entry+"\x00")) {
			_ = syscall.Kill(pid, signal) // it may just have ended
		}
	}
}
