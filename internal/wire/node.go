package wire

// Node says which daemon is meant and where it listens.
type Node struct {
	// Boot is random for each daemon process and never zero, so a restarted daemon is another node.
	Boot uint64 `msgpack:"boot"`
	Host string `msgpack:"host"`
	// Addrs holds literal "ip:port" pairs, best first. It is empty for a job on one node.
	Addrs []string `msgpack:"addrs"`
	// Machine is the same on nodes that share a kernel, and so its processors.
	Machine uint32 `msgpack:"machine"`
	// Rails indexes an address of each interface that is as fast as the first, where there are several.
	Rails []int `msgpack:"rails,omitempty"`
	// First, if not zero, counts from 1 to the address that a dial should try before the one that has worked.
	First int `msgpack:"-"`
	// RDMA says that its links start with a negotiation, if the other end's do too.
	RDMA bool `msgpack:"rdma,omitempty"`
}
