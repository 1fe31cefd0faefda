package diagnose

import (
	"cmp"
	"fmt"

	"github.com/ringd/ringd/internal/wire"
)

// notFinite is the earliest sum that any rank has noted, since one NaN soon gives all ranks some.
type notFinite struct {
	first  *wire.NotFinite
	ranks  []int
	rounds int
}

func (n *notFinite) add(note wire.Note) {
	order := -1
	if found := note.NotFinite; n.first != nil && found.Group == n.first.Group {
		order = cmp.Compare(found.Call.Seq, n.first.Call.Seq)
	} else if n.first != nil {
		order = cmp.Or(cmp.Compare(found.Steps, n.first.Steps), cmp.Compare(found.At, n.first.At), 1)
	}
	if order < 0 {
		n.first, n.ranks = note.NotFinite, nil
	}
	if order <= 0 {
		n.ranks = append(n.ranks, note.Ranks...)
	}
}

// judgeNotFinite waits for a second round, since a node may have answered the first before its rank had made the call.
func (h *Health) judgeNotFinite(isLast bool) []wire.Event {
	n := &h.notFinite
	if n.first == nil {
		return nil
	}
	n.rounds++
	if n.rounds < 2 && !isLast {
		return nil
	}
	first, ranks := n.first, n.ranks
	*n = notFinite{}
	call := first.Call.Name() + first.Call.String()[len(first.Call.Kind.String()):]
	if first.Steps > 0 {
		call += fmt.Sprintf(", in step %d", first.Steps+1)
	}
	message := fmt.Sprintf("a sum's input was not finite: %s gave the first NaN or infinity, to %s", h.name(ranks), call)
	if len(ranks) >= first.Size {
		if first.Steps == 0 {
			return nil // ranks that do not train, and all do so at once, probably mean to
		}
		message += ". That is all ranks of the group, so look at what they share, such as the learning rate"
	}
	return []wire.Event{{Kind: wire.NotFiniteInput, Ranks: ranks, Message: message}}
}
