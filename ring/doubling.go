package ring

import "math/bits"

// double is an all-reduce of a small chunk among a power of two of nodes, which takes fewer messages than a sweep. Each node
// beyond that number hands its data to a neighbour first, and gets the result back.
func (p *program) double(bytes, last int) {
	core := 1 << (bits.Len(uint(p.nodes)) - 1)
	paired := 2 * (p.nodes - core)
	if p.self < paired && p.self%2 == 1 {
		p.add(store, p.self-1, 0, bytes, p.add(send, p.self-1, 0, bytes, last))
		return
	}
	place := p.self - paired/2
	if p.self < paired {
		last, place = p.add(addAfter, p.self+1, 0, bytes, last), p.self/2
	}
	for distance := 1; distance < core; distance *= 2 {
		peer := (place ^ distance) + min(place^distance, paired/2)
		last = p.add(p.inNodeOrder(peer), peer, 0, bytes, p.add(send, peer, 0, bytes, last))
	}
	if p.self < paired {
		p.add(send, p.self+1, 0, bytes, last)
	}
}

// inNodeOrder makes two partners compute the same bits.
func (p *program) inNodeOrder(peer int) action {
	if peer < p.self {
		return addBefore
	}
	return addAfter
}
