package wire

// Mail and Parts are the Lanes of the links between two ranks: for sends, and for the parts of collectives.
const (
	Mail  = -1
	Parts = -2
)

// IsMail reports whether a lane is one of those.
func IsMail(lane int) bool { return lane == Mail || lane == Parts }

// LinkID names a link to its owner. Peer is the node at the other end of a lane's, and the partner's rank for mail.
type LinkID struct {
	Lane int `msgpack:"lane"`
	Peer int `msgpack:"peer"`
}

// LinkState is what has become of a connection.
type LinkState uint8

const (
	// LinkOpen comes with the connection's descriptor.
	LinkOpen LinkState = iota + 1
	// LinkEnded means that both ends have stopped sending, and all has arrived.
	LinkEnded
	// LinkLeft means that the partner has left the group, and LinkFailed that there is no connection for another reason.
	LinkLeft
	LinkFailed
)

// LinkNews is about one of the connections that carry a link. They are numbered from 0.
type LinkNews struct {
	Epoch   int       `msgpack:"epoch"`
	ID      LinkID    `msgpack:"id"`
	Number  int       `msgpack:"number"`
	State   LinkState `msgpack:"state"`
	Failure string    `msgpack:"failure"`
	// Impassable comes with a first connection, and has what other links to that node have found.
	Impassable Impassable `msgpack:"impassable,omitempty"`
}

// LinkRequest asks for a connection.
type LinkRequest struct {
	ID     LinkID `msgpack:"id"`
	Number int    `msgpack:"number"`
}

// LinkFault says that the call Seq cannot go on over a link. A lane names its own node for what it finds in the window.
type LinkFault struct {
	ID  LinkID `msgpack:"id"`
	Seq uint64 `msgpack:"seq"`
	// Cause is LinkBroken, Mismatch, Corrupt or Exhausted.
	Cause Cause  `msgpack:"cause"`
	How   string `msgpack:"how"`
}
