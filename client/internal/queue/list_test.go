package queue

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestListsAgreeWithSlices(t *testing.T) {
	type item struct{ place Place[*item] }
	var lists Lists[int, *item]
	var naive [3][]*item
	random := rand.New(rand.NewPCG(1, 0))
	for step := range 10_000 {
		key := random.IntN(len(naive))
		if held := naive[key]; len(held) > 0 && random.IntN(5) < 3 {
			i := random.IntN(len(held))
			lists.Remove(key, &held[i].place)
			naive[key] = slices.Delete(held, i, i+1)
		} else {
			added := new(item)
			lists.Push(key, &added.place, added)
			naive[key] = append(held, added)
		}
		for key, held := range naive {
			if lists.First(key) != append(slices.Clip(held), nil)[0] {
				t.Fatalf("step %d: key %d has another first item", step, key)
			}
		}
		if lists.IsEmpty() != (len(slices.Concat(naive[:]...)) == 0) {
			t.Fatalf("step %d: it is wrong about being empty", step)
		}
	}
}
