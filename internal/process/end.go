package process

import (
	"os"
	"time"
)

// KillUnlessSaving waits for a save to finish, up to a limit. It sends no TERM, which a program may answer with exit code 0.
func KillUnlessSaving(pid int, limit time.Duration) {
	// reportWithin lets a rank that waits in a call report its fault.
	const lookEvery, reportWithin = 100 * time.Millisecond, time.Second
	handle, _ := os.FindProcess(pid) // it never fails on Linux
	defer func() { _ = handle.Release() }()
	watcher := Watch(pid)
	defer watcher.Close()
	var saves Saves
	for began := SinceBoot(); SinceBoot()-began < reportWithin || (saves.Saving() != "" && SinceBoot()-began < limit); time.Sleep(lookEvery) {
		if watcher.State() == Exited {
			return
		}
		saves.Look(Family(pid), SinceBoot(), true)
	}
	_ = handle.Kill() // it may just have ended
}
