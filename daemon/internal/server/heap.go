package server

import (
	"errors"
	"os"
	"slices"

	"github.com/ringd/ringd/internal/data/shm"
	"github.com/ringd/ringd/internal/process"
	"github.com/ringd/ringd/internal/wire"
)

// heap is the file from which a job's ranks on this node allocate shared buffers. The daemon never maps it.
type heap struct {
	job  string
	file *os.File
	// ranges counts those given out. None is given out twice, since a buffer may outlive its group.
	ranges int
	users  []*connection
	// leavers holds, by pid, the processes that have left a group but may still use their buffers.
	leavers map[int]*leaver
}

type leaver struct {
	process *process.Watcher
	ranges  []int
}

func (s *Server) joinHeap(c *client) error {
	if c.heap != nil || c.isWrapper {
		return nil
	}
	h := s.heaps[c.Join.Job]
	if h == nil {
		// Under ulimit -f only Alloc has to fail.
		file, err := shm.Create("ringd-heap", min(shm.HeapRanges*shm.HeapRangeBytes, process.LargestFile()))
		if err != nil {
			return err
		}
		h = &heap{job: c.Join.Job, file: file, leavers: map[int]*leaver{}}
		s.heaps[h.job] = h
	}
	c.heap, c.heapRange, h.users = h, -1, append(h.users, c.connection)
	if h.ranges == shm.HeapRanges {
		return errors.New("too many ranks have come and gone on this node")
	}
	c.heapRange = h.ranges
	h.ranges++
	return nil
}

// releaseHeap takes over the watcher of a connection that has ended.
func (s *Server) releaseHeap(c *connection) {
	h := c.heap
	if h == nil {
		c.process.Close()
		return
	}
	h.users = slices.DeleteFunc(h.users, func(user *connection) bool { return user == c })
	s.reclaim(h) // so that a pid that is used again is not taken for its last owner
	left := h.leavers[c.conn.Pid]
	if left == nil {
		left = &leaver{process: c.process}
		h.leavers[c.conn.Pid] = left
	} else {
		c.process.Close()
	}
	if c.heapRange >= 0 {
		left.ranges = append(left.ranges, c.heapRange)
	}
	if len(h.users) == 0 {
		for _, left := range h.leavers {
			left.process.Close()
		}
		delete(s.heaps, h.job)
		_ = h.file.Close() // nothing to flush
	}
}

// reclaim frees the buffers of dead processes, once no group can mistake the zeros for their data.
func (s *Server) reclaim(h *heap) {
	for pid, left := range h.leavers {
		if left.process.State() != process.Exited {
			continue
		}
		left.process.Close()
		delete(h.leavers, pid)
		for _, user := range h.users {
			for _, c := range user.seats {
				if user.conn.Pid == pid {
					c.markWithdrawn()
				}
			}
		}
		file, err := wire.Duplicate(int(h.file.Fd()))
		if err != nil {
			continue // the buffers then stay until the job ends
		}
		s.background(func() {
			for _, index := range left.ranges {
				_ = shm.Discard(file, int64(index)*shm.HeapRangeBytes, shm.HeapRangeBytes) // if it fails, they stay until the job ends
			}
			_ = file.Close()
		})
	}
}
