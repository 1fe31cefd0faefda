// Package liveness names what one daemon can tell about another.
package liveness

// State is whether a peer answers.
type State int

const (
	// Alive means that it answers, also after a broken connection or a spell of Silent or Blocked.
	Alive State = iota
	// Gone means that a redial was refused or met another daemon. It is final.
	Gone
	// Silent means that neither the link, for --dead-after of this process's running time, nor gossip answers.
	Silent
	// Blocked means that the link has been silent for as long, but gossip answers.
	Blocked
)

func (s State) String() string {
	return [...]string{Alive: "alive", Gone: "gone", Silent: "silent", Blocked: "blocked"}[s]
}
