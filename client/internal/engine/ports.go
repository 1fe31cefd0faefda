package engine

import (
	"context"
	"errors"
	"time"
)

// closeWithin is how long Close waits for the driver, which may itself wait for all the trainer's kernels.
const closeWithin = 500 * time.Millisecond

// Ports opens one mapping of host memory to each GPU that needs it. It is for one goroutine at a time.
type Ports struct {
	// Host must stay mapped until Close unmaps it.
	Host []byte

	all map[any]*opening
}

type opening struct {
	done chan struct{}
	port Port
	err  error
}

// Get returns nil while the port is being opened, so that a driver that blocks keeps no call from its way out.
func (p *Ports) Get(device Device) (Port, error) {
	o := p.all[device.Place()]
	if o == nil {
		if p.all == nil {
			p.all = map[any]*opening{}
		}
		o = &opening{done: make(chan struct{})}
		p.all[device.Place()] = o
		go func(host []byte) {
			defer close(o.done)
			o.port, o.err = device.Open(host)
		}(p.Host)
	}
	select {
	case <-o.done:
		return o.port, o.err
	default:
		return nil, nil
	}
}

// Store copies the start of Host to a device, and waits until it is there.
func (p *Ports) Store(ctx context.Context, device Device, out []byte) error {
	port, err := p.Get(device)
	if port == nil && err == nil {
		select {
		case <-p.all[device.Place()].done:
			port, err = p.Get(device)
		case <-ctx.Done():
			err = errors.New(device.String() + ": cannot pin host memory: " + context.Cause(ctx).Error())
		}
	}
	if err != nil {
		return err
	}
	port.Store(out, p.Host[:len(out)])
	return port.Drain(ctx)
}

// Close calls first if there are ports, closes them, and then calls unmap. If a GPU is busy or hung, all that
// goes on in the background.
func (p *Ports) Close(first func(), unmap func() error) error {
	all := p.all
	if *p = (Ports{}); len(all) == 0 {
		return unmap()
	}
	closed := make(chan error, 1)
	go func() {
		first()
		for _, o := range all {
			if <-o.done; o.err == nil {
				_ = o.port.Close() // fails only in a ruined context, which the calls have reported
			}
		}
		closed <- unmap()
	}()
	select {
	case err := <-closed:
		return err
	case <-time.After(closeWithin):
		return nil
	}
}
