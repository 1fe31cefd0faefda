// Package queue has first-in, first-out queues that stop allocating once they have been as long as they get.
package queue

// Queue is empty at first.
type Queue[T any] struct {
	items []T
	head  int
}

// All lists the items, oldest first, until the next change.
func (q *Queue[T]) All() []T { return q.items[q.head:] }

func (q *Queue[T]) Len() int { return len(q.items) - q.head }

func (q *Queue[T]) Push(item T) {
	if q.head > 0 && len(q.items) == cap(q.items) && q.head >= len(q.items)/2 {
		kept := copy(q.items, q.All())
		clear(q.items[kept:])
		q.items, q.head = q.items[:kept], 0
	}
	q.items = append(q.items, item)
}

// Pop drops the oldest item.
func (q *Queue[T]) Pop() {
	var zero T
	q.items[q.head] = zero
	q.head++
	if q.head == len(q.items) {
		q.items, q.head = q.items[:0], 0
	}
}
