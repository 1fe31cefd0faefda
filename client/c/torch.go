package main

// #include "bridge.h"
import "C"

import (
	"context"

	"github.com/ringd/ringd/client/internal/comm"
	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/client/internal/mail"
	"github.com/ringd/ringd/internal/data/plan"
)

// torchRules are where a backend of PyTorch's differs from the C API.
type torchRules struct{ fit mail.Fit }

// apply lets a call's own timeout be longer than the group's. A send or receive has none: its caller expires it.
func (r *torchRules) apply(spec *engine.Spec, m *callOptions) {
	spec.Timeout, m.timeout = m.timeout, 0
	spec.Patient, spec.Fit = spec.Kind >= plan.Send, r.fit
}

//export goServeTorch
func goServeTorch(handle C.uintptr_t, replaced *C.char) C.ringd_status_t {
	return callOn(handle, nil, func(g *group, _ callOptions) error {
		rules := new(torchRules)
		if replaced != nil {
			rules.fit = mail.FewerBytes
			standIn(g.comm.Load(), replaced)
		}
		g.torch.Store(rules)
		return nil
	})
}

//export goTimeout
func goTimeout(handle C.uintptr_t, out *C.int64_t) C.ringd_status_t {
	return withComm(handle, func(c *comm.Comm) error {
		*out = C.int64_t(c.Timeout().Milliseconds())
		return nil
	})
}

//export goExpire
func goExpire(handle C.uintptr_t) C.ringd_status_t {
	return withRequest(handle, func(r *request) error {
		r.cancel(context.DeadlineExceeded)
		return nil
	})
}
