package supervise

import (
	"context"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/prometheus/procfs"
)

const (
	// mostListBytes keeps a list of files within one message, and mostPreloadBytes bounds what a spare reads of them.
	mostListBytes    = 2 << 20
	mostPreloadBytes = 16 << 30
)

// loadedFiles adds the programs and libraries of some processes to a list of modules. It leaves out mapped data, which may be huge.
func loadedFiles(pids []int, modules []string) []string {
	paths := slices.Clone(modules)
	for _, pid := range pids {
		if proc, err := procfs.NewProc(pid); err == nil {
			mappings, _ := proc.ProcMaps() // it may just have ended
			for _, mapping := range mappings {
				if mapping.Perms.Execute && strings.HasPrefix(mapping.Pathname, "/") {
					paths = append(paths, mapping.Pathname)
				}
			}
		}
	}
	slices.Sort(paths)
	size := 0
	return slices.DeleteFunc(slices.Compact(paths), func(path string) bool {
		size += len(path) + 5 // for its length
		return size > mostListBytes
	})
}

// preload brings files into this node's page cache. It passes over those that it cannot read.
func preload(ctx context.Context, paths []string) {
	left := int64(mostPreloadBytes)
	for _, path := range paths {
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() > left || ctx.Err() != nil {
			continue
		}
		if file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0); err == nil {
			read, _ := io.CopyN(io.Discard, file, left)
			left -= read
			_ = file.Close()
		}
	}
}
