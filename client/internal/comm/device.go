package comm

import (
	"context"

	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/wire"
)

// storeOnDevice hands a held result to a GPU. The call has been committed, so only the group's timeout ends
// the wait. The caller holds made.holding.
func (e *elastic) storeOnDevice(made *epoch, spec *engine.Spec) error {
	ctx, cancel := context.WithTimeout(context.Background(), made.session.callTimeout())
	defer cancel()
	made.holdPorts.Host = made.hold
	err := made.holdPorts.Store(ctx, spec.Device, spec.Out)
	if err == nil {
		return nil
	}
	current := e.comm.current.Load()
	fault := current.layout.Blame(current.rank, wire.DeviceError, "failed in %v: %v", spec.Kind, err)
	_ = current.engine.Stop(fault) // an earlier cause must not hide that the output is missing
	return &fault
}
