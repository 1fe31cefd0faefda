package server

import (
	"bytes"

	"github.com/ringd/ringd/internal/wire"
)

// askForSecret has the local tasks fetch rank 0's secret through the launcher, where that can be done. A stranger can
// bring this about too, but then all get the secret that they had.
func (s *Server) askForSecret() {
	for c := range s.connections {
		if s.job.SharesSecret && !c.askedForSecret {
			c.askedForSecret = true
			c.outbox.push(wire.Reply{WantSecret: true})
		}
	}
}

// takeSecret opens the daemon's port anew. Under its old secret no group can have formed.
func (s *Server) takeSecret(secret []byte) {
	if !s.job.SharesSecret || bytes.Equal(secret, s.job.Secret) || s.past.formed(s.job.ID) || (s.restarter != nil && s.restarter.machine != nil) {
		return
	}
	s.job.Secret, s.secretsDiffer = secret, true
	if s.mesh == nil {
		return
	}
	old := s.mesh
	old.Close(0)
	s.mesh = nil
	clear(s.leading)
	err := s.openMesh(len(s.job.Hosts))
	if err != nil {
		s.mesh = old
	}
	for _, f := range s.formations {
		f.progress, f.trouble = nil, ""
		if f.review(); err != nil {
			f.fail(s.cannot("open its port again", err))
		}
	}
}

// divided reports whether some node of the job is known to have started from another secret.
func (s *Server) divided() bool {
	s.secretsDiffer = s.secretsDiffer || (s.mesh != nil && s.mesh.MetWrongSecret())
	return s.secretsDiffer
}
