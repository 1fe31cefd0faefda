//go:build cuda

package device

import (
	"time"

	"github.com/ringd/ringd/client/internal/engine"
	"github.com/ringd/ringd/internal/gpu"
)

// closeWithin is how long Close waits for the driver, which may itself wait for all the trainer's kernels.
const closeWithin = 500 * time.Millisecond

// pins opens one mapping of host memory to each GPU that needs it. It is for one goroutine at a time.
type pins struct {
	host    []byte
	ports   map[gpu.Place]*opening
	polling bool
	// link is nil until the first call that all local ranks wish to run on the peer path.
	link *link
}

// opening happens in the background, so that a driver that blocks keeps no call from its way out.
type opening struct {
	done chan struct{}
	port *port
	err  error
}

func pinsOf(slot *engine.Pins, host []byte) *pins {
	if *slot == nil {
		*slot = &pins{host: host, ports: map[gpu.Place]*opening{}}
	}
	return (*slot).(*pins)
}

func (p *pins) open(place gpu.Place) *opening {
	if p.ports[place] == nil {
		o := &opening{done: make(chan struct{})}
		p.ports[place] = o
		go func() {
			defer close(o.done)
			o.port, o.err = openPort(place, p)
		}()
	}
	return p.ports[place]
}

// poll returns nothing until the port is open.
func (o *opening) poll() (*port, error) {
	if !isClosed(o.done) {
		return nil, nil
	}
	return o.port, o.err
}

func isClosed(done chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// note returns done, and remembers for Polled if it was false.
func (p *pins) note(done bool) bool {
	p.polling = p.polling || !done
	return done
}

func (p *pins) Polled() (polling bool) {
	polling, p.polling = p.polling, false
	return polling
}

// Close goes on in the background if a GPU is busy or hung.
func (p *pins) Close(unmap func() error) error {
	closed := make(chan error, 1)
	go func() {
		if p.link != nil {
			p.link.close()
		}
		for _, o := range p.ports {
			<-o.done
			if o.err == nil {
				o.port.close()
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
