package process

import (
	"fmt"
	"os"
	"time"
)

// No system call says that a checkpoint is whole. So a process counts as saving from its first write to a file that is no
// log, until it has paused for longer than a save would.
const (
	// A save may pause for idlePause while it does nothing, for busyPause while it computes or has its file open, and for
	// openPause if that file is large. A file that has been open for longer than that is taken for a log.
	idlePause = 5 * time.Second
	busyPause = 30 * time.Second
	openPause = 2 * time.Minute
	// bulkBytes within idlePause are a save, whichever file they go to.
	bulkBytes = 256 << 10
	// trickleFor bounds the wait for small writes that go on and on, as those of a heartbeat do.
	trickleFor = 30 * time.Second
)

// Saves tells whether processes are in the middle of a save. It needs a Look every few seconds while they run, and about
// ten in a second once they are to end. Its zero value has seen nothing.
type Saves struct {
	// Bulk says that any of them has written as much as a checkpoint takes, before they were to end.
	Bulk    bool
	writers map[int]*writer
	// openedAt has the files that any of them has open, since children inherit them.
	openedAt map[string]time.Duration
	// now is the time of the last look, and endingSince that of the first at which the processes were to end.
	now, endingSince time.Duration
}

// A writer's times are zero until the thing has happened.
type writer struct {
	sample
	// path is the last file that it has been seen to save to.
	path string
	// recent counts its bytes since countedFrom.
	recent                                 uint64
	countedFrom, wroteAt, bulkAt, workedAt time.Duration
}

// Look samples the processes, and forgets all others. The first look only finds where they stand. now is positive.
func (s *Saves) Look(pids []int, now time.Duration, isEnding bool) {
	samples := map[int]sample{}
	for _, pid := range pids {
		if seen, isAlive := takeSample(pid); isAlive {
			known := s.writers[pid]
			seen.awaitsDisk = isEnding && (known == nil || isWithin(known.wroteAt, now, openPause)) && awaitsDisk(pid)
			samples[pid] = seen
		}
	}
	s.take(samples, now, isEnding)
}

func (s *Saves) take(samples map[int]sample, now time.Duration, isEnding bool) {
	next := Saves{Bulk: s.Bulk, writers: map[int]*writer{}, openedAt: map[string]time.Duration{}, now: now, endingSince: s.endingSince}
	if isEnding && s.endingSince == 0 {
		next.endingSince = now
	}
	for pid, seen := range samples {
		for path := range seen.files {
			since, isKnown := s.openedAt[path]
			if !isKnown && s.now > 0 {
				since = now
			}
			next.openedAt[path] = since
		}
		w := s.writers[pid]
		if w == nil {
			w = &writer{sample: seen}
		}
		if s.writers[pid] == nil && s.now > 0 {
			w.dirtied = 0 // a new process has written all of it since the last look
		}
		w.takeWrites(seen, &next, s.endingSince > 0)
		const tick = 10 * time.Millisecond
		if seen.runs || time.Duration(growth(w.cpu, seen.cpu))*tick > max((now-s.now)/4, tick) {
			w.workedAt = now
		}
		w.sample, next.writers[pid] = seen, w
		next.Bulk = next.Bulk || (w.bulkAt > 0 && s.endingSince == 0)
	}
	*s = next
}

// takeWrites counts pipes and sockets only if asked. They are busy while a job trains, and afterwards may carry a checkpoint.
func (w *writer) takeWrites(seen sample, s *Saves, countsSockets bool) {
	now, page := s.now, uint64(os.Getpagesize())
	var toFiles, logPages uint64
	hasSaved := isOpen(w.sample, w.path) && !isOpen(seen, w.path)
	for path, file := range seen.files {
		from := w.files[path].position
		grown := growth(from, file.position)
		toFiles += grown
		isLog := file.isLog || !isWithin(s.openedAt[path], now, openPause)
		if isLog && w.path == path && !isWithin(w.bulkAt, now, openPause) {
			w.path = ""
		}
		switch {
		case grown >= bulkBytes || (!isLog && (grown > 0 || (s.openedAt[path] == now && file.isWriteOnly))):
			hasSaved, w.path = true, path
		case grown > 0:
			logPages += file.position/page - from/page + 1
		}
	}
	// This also shows the files that were opened and closed between two looks.
	dirtied := growth(w.dirtied+logPages*page, seen.dirtied)
	if !isWithin(w.countedFrom, now, idlePause) {
		w.countedFrom, w.recent = now, 0
	}
	if countsSockets {
		toFiles = max(toFiles, growth(w.passed, seen.passed))
	}
	w.recent += max(toFiles, dirtied)
	if w.recent >= bulkBytes || (seen.awaitsDisk && isWithin(w.bulkAt, now, openPause)) {
		w.recent, w.bulkAt = 0, now
	}
	if hasSaved || dirtied > 0 || seen.awaitsDisk || w.bulkAt == now {
		w.wroteAt = now
	}
}

// Saving describes the write of a process that is in the middle of a save, or returns nothing.
func (s *Saves) Saving() string {
	isRecent := func(then, limit time.Duration) bool { return isWithin(then, s.now, limit) }
	for pid, w := range s.writers {
		file, hasFile := w.files[w.path]
		isPaused := hasFile && file.isWriteOnly && !file.isLog
		goesOn := isRecent(w.wroteAt, idlePause) || (isRecent(w.wroteAt, busyPause) && (isPaused || isRecent(w.workedAt, time.Second)))
		goesOn = goesOn && (s.endingSince == 0 || isRecent(max(s.endingSince, w.bulkAt), trickleFor))
		switch {
		case hasFile && (goesOn || (isPaused && isRecent(w.bulkAt, openPause))):
			return fmt.Sprintf("process %d is writing %s", pid, w.path)
		case goesOn:
			return fmt.Sprintf("process %d has just been writing files", pid)
		}
	}
	return ""
}

// Finished hears that what a process has written so far is no save in progress.
func (s *Saves) Finished(pid int) {
	if w := s.writers[pid]; w != nil {
		w.wroteAt, w.path = 0, ""
	}
}

// Computing reports whether any of the processes was using a processor at the last look.
func (s *Saves) Computing() bool {
	for _, w := range s.writers {
		if w.workedAt == s.now {
			return true
		}
	}
	return false
}

func isOpen(s sample, path string) bool {
	_, found := s.files[path]
	return found
}

func isWithin(then, now, limit time.Duration) bool { return then > 0 && now-then < limit }

func growth(from, to uint64) uint64 { return to - min(from, to) }
