package lane

import (
	"testing"

	"github.com/ringd/ringd/internal/data/plan"
)

func TestOnlyABufferThatComesAgainKeepsErrors(t *testing.T) {
	all, seq := carries{}, uint64(0)
	find := func(buffer plan.BufferID, count uint64) *[]byte {
		seq++
		all.find(buffer, plan.Signature{Seq: seq, Count: count}, 0)
		return all.find(buffer, plan.Signature{Seq: seq, Count: count}, 1)
	}
	for buffer := range plan.BufferID(100_000) {
		if find(buffer, 10) != nil || len(all) > 1<<16 {
			t.Fatalf("the new buffer %d has errors, among %d", buffer, len(all))
		}
	}
	if kept := find(99_999, 10); kept == nil || find(99_999, 10) != kept {
		t.Error("a buffer that has come again has lost its errors")
	}
	if find(99_999, 11) != nil || find(99_999-1<<16, 11) != nil || find(0, 10) != nil {
		t.Error("errors have gone to another buffer")
	}
}
