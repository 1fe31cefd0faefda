package server

import (
	"errors"
	"os"
	"slices"

	"github.com/ringd/ringd/internal/shm"
)

// heap is the file from which a job's ranks on this node allocate shared buffers. The daemon never maps it.
type heap struct {
	job  string
	file *os.File
	// ranges counts those given out. None is given out twice, since a buffer may outlive its group.
	ranges int
	users  []*client
}

func (s *Server) joinHeap(c *client) error {
	h := s.heaps[c.join.Job]
	if h == nil {
		file, err := shm.Create("ringd-heap", shm.HeapRanges*shm.HeapRangeBytes)
		if err != nil {
			// Under ulimit -f only Alloc has to fail.
			if file, err = shm.Create("ringd-heap", 0); err != nil {
				return err
			}
		}
		h = &heap{job: c.join.Job, file: file}
		s.heaps[h.job] = h
	}
	c.heap, c.heapRange, h.users = h, -1, append(h.users, c)
	if c.join.Subgroup != nil {
		return nil
	}
	if h.ranges == shm.HeapRanges {
		return errors.New("too many ranks have come and gone on this node")
	}
	c.heapRange = h.ranges
	h.ranges++
	return nil
}

// releaseHeap frees a dead process's buffers, once no group can mistake the zeros for its data.
func (s *Server) releaseHeap(c *client, dead bool) {
	h := c.heap
	if h == nil {
		return
	}
	h.users = slices.DeleteFunc(h.users, func(user *client) bool { return user == c })
	if len(h.users) == 0 {
		delete(s.heaps, h.job)
		_ = h.file.Close() // nothing to flush
		return
	}
	if !dead || c.heapRange < 0 {
		return
	}
	for _, user := range h.users {
		if m := user.member; m != nil && user.conn.Pid == c.conn.Pid {
			m.epoch.window.Ranks[m.local].Withdrawn.Store(1)
		}
	}
	if file, err := duplicate(h.file); err == nil {
		s.chore(func() {
			_, _ = shm.Discard(file, int64(c.heapRange)*shm.HeapRangeBytes, shm.HeapRangeBytes), file.Close() // at worst they go with the job
		})
	}
}
