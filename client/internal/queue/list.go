package queue

// List is a queue from whose middle an item can be taken at once. It allocates nothing, since each item brings its own
// Place. It is empty at first.
type List[T any] struct {
	first, last *Place[T]
	length      int
}

// Place links an item into one list at a time.
type Place[T any] struct {
	item           T
	earlier, later *Place[T]
}

func (l *List[T]) Len() int { return l.length }

// First returns the oldest item, or zero.
func (l *List[T]) First() (item T) {
	if l.first == nil {
		return item
	}
	return l.first.item
}

// All yields the items, oldest first. The one that has just been yielded may be removed.
func (l *List[T]) All(yield func(T) bool) {
	for at := l.first; at != nil; {
		later := at.later
		if !yield(at.item) {
			return
		}
		at = later
	}
}

func (l *List[T]) Push(at *Place[T], item T) {
	*at = Place[T]{item: item, earlier: l.last}
	if l.last == nil {
		l.first = at
	} else {
		l.last.later = at
	}
	l.last = at
	l.length++
}

// Remove takes a place that is in the list.
func (l *List[T]) Remove(at *Place[T]) {
	if at.earlier == nil {
		l.first = at.later
	} else {
		at.earlier.later = at.later
	}
	if at.later == nil {
		l.last = at.earlier
	} else {
		at.later.earlier = at.earlier
	}
	*at = Place[T]{}
	l.length--
}

// Lists has a List for each key, and keeps none that is empty. It is empty at first.
type Lists[K comparable, T any] struct {
	// One key is kept beside the map. That is often all, and spares a small message a third of its time.
	key    K
	list   List[T]
	others map[K]List[T]
}

// IsEmpty reports whether no key has an item.
func (ls *Lists[K, T]) IsEmpty() bool { return ls.list.length == 0 && len(ls.others) == 0 }

func (ls *Lists[K, T]) isBeside(key K) bool { return ls.list.length > 0 && ls.key == key }

// First returns a key's oldest item, or zero.
func (ls *Lists[K, T]) First(key K) T {
	if ls.isBeside(key) {
		return ls.list.First()
	}
	l := ls.others[key]
	return l.First()
}

func (ls *Lists[K, T]) Push(key K, at *Place[T], item T) {
	if ls.isBeside(key) || ls.IsEmpty() {
		ls.key = key
		ls.list.Push(at, item)
		return
	}
	if ls.others == nil {
		ls.others = map[K]List[T]{}
	}
	l := ls.others[key]
	l.Push(at, item)
	ls.others[key] = l
}

// Remove takes a place that is in the key's list.
func (ls *Lists[K, T]) Remove(key K, at *Place[T]) {
	if ls.isBeside(key) {
		ls.list.Remove(at)
		return
	}
	l := ls.others[key]
	l.Remove(at)
	if l.length == 0 {
		delete(ls.others, key)
	} else {
		ls.others[key] = l
	}
}
