package python

import (
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

const mostWorkers = 256

func passes(stack []wire.StackFrame, file string) bool {
	return slices.ContainsFunc(stack, func(frame wire.StackFrame) bool { return strings.HasSuffix(frame.File, "/torch/utils/data/"+file) })
}

// busyWorker returns the stack of a loader's worker that is fetching a batch, if a stack waits for that loader.
func (in *Interpreter) busyWorker(waiting []wire.StackFrame) []wire.StackFrame {
	if !passes(waiting, "dataloader.py") {
		return nil
	}
	family := process.Family(os.Getpid())[1:]
	image, start := imageAt(os.Getpid(), func(m *procfs.ProcMap) bool {
		return uint64(m.StartAddr) <= in.CodeType && in.CodeType < uint64(m.EndAddr)
	})
	for _, pid := range family[:min(len(family), mostWorkers)] {
		// A worker that is no fork has the interpreter elsewhere. From Python 3.11, its first thread's state moves with it.
		worker, thread := *in, in.Trainer
		worker.read = memoryOf(pid)
		if _, moved := imageAt(pid, func(m *procfs.ProcMap) bool { return m.Pathname == image }); moved != start {
			worker.CodeType, thread = in.CodeType+moved-start, in.Main+moved-start
		}
		if stack := worker.stack(thread); passes(stack, "_utils/fetch.py") {
			return stack
		}
	}
	return nil
}

// imageAt finds a mapping, and returns its file and where that starts in memory.
func imageAt(pid int, matches func(*procfs.ProcMap) bool) (file string, start uint64) {
	var mappings []*procfs.ProcMap
	if proc, err := procfs.NewProc(pid); err == nil {
		mappings, _ = proc.ProcMaps() // it may have ended
	}
	index := slices.IndexFunc(mappings, matches)
	if index < 0 {
		return "", 0
	}
	file = mappings[index].Pathname
	return file, uint64(mappings[slices.IndexFunc(mappings, func(m *procfs.ProcMap) bool { return m.Pathname == file })].StartAddr)
}
