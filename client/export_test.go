package client

import "github.com/ringd/ringd/client/internal/comm"

// WithNodeName lets one test process have ranks on several nodes.
func WithNodeName(name string) Option { return Option{func(o *comm.Options) { o.NodeName = name }} }
