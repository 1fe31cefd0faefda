package mesh

import "sync"

// serial runs functions one after another, on a goroutine that exists only while there are any.
type serial struct {
	mu      sync.Mutex
	queue   []func()
	running bool
}

func (s *serial) push(task func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queue = append(s.queue, task)
	if !s.running {
		s.running = true
		go s.run()
	}
}

func (s *serial) run() {
	for {
		s.mu.Lock()
		batch := s.queue
		s.queue, s.running = nil, len(batch) > 0
		s.mu.Unlock()
		if len(batch) == 0 {
			return
		}
		for i, task := range batch {
			batch[i] = nil
			task()
		}
	}
}
