package server

import (
	"bytes"

	"github.com/ringd/ringd/internal/wire"
)

// askForSecret has the local tasks fetch rank 0's secret through the launcher. A stranger can bring this about too, but
// then all get the secret that they had.
func (s *Server) askForSecret() {
	for c := range s.connections {
		if !c.askedForSecret {
			c.askedForSecret = true
			c.outbox.push(wire.Reply{WantSecret: true})
		}
	}
}

// takeSecret opens the daemon's port anew. Under its old secret no group can have formed.
func (s *Server) takeSecret(secret []byte) {
	if !s.job.SharesSecret || bytes.Equal(secret, s.job.Secret) || s.node.HasMet() {
		return
	}
	s.job.Secret = secret
	problem := ""
	if old := s.mesh; old != nil {
		old.Close(0)
		s.mesh = nil
		if err := s.openMesh(len(s.job.Hosts)); err != nil {
			s.mesh, problem = old, s.cannot("open its port again", err)
		}
	}
	s.node.Reopened(problem)
}
