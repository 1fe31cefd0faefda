package bench

import "github.com/ringd/ringd/client"

// A GPU is opened before the job is joined, so that a rank without one fails at once.
type GPU interface {
	// On returns the Device of the GPU's memory. The Comm must be closed first.
	On(comm *client.Comm) Device
	Close() error
}
