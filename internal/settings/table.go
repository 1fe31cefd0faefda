package settings

import (
	"math"
	"time"
)

const (
	// MaxStreams bounds the sockets of one ring link.
	MaxStreams = 8
	// MaxRanks bounds the size of a job.
	MaxRanks = 1 << 20
	// These are InfiniBand's own limits.
	MaxPKeyIndex, MaxServiceLevel = math.MaxUint16, 15

	defaultStartTimeout = time.Minute
)

type row struct {
	name  string
	value value
	usage string
	// secret keeps a setting off command lines, which other users can read, and out of messages.
	secret bool
}

// table ties each setting to its field in s. A back-quoted word in a usage names the flag's argument.
func (s *Settings) table() []row {
	return []row{
		{name: "dead-after", value: duration(&s.DeadAfter, 10*time.Second),
			usage: "how long a stopped process or a silent node is given before it counts as dead"},
		{name: "timeout", value: duration(&s.Timeout, 30*time.Minute),
			usage: "how long a call waits for a live rank that is late"},
		{name: "start-timeout", value: duration(&s.StartTimeout, defaultStartTimeout),
			usage: "how long start-up waits for the launcher and for every rank; the default grows by a minute for every 128 nodes"},
		{name: "hang-after", value: duration(&s.HangAfter, 0),
			usage: "end or restart a job in which no rank has made a call for this long (0s: never)"},
		{name: "interface", value: text(&s.Interface, nil),
			usage: "`list` of the interfaces or CIDRs to use; ^ excludes"},
		{name: "port-range", value: portRange(&s.PortRange),
			usage: "listen only on ports `LOW-HIGH`"},
		{name: "secret", value: text(&s.Secret, nil), secret: true},
		{name: "secret-file", value: text(&s.SecretFile, nil),
			usage: "`file` that holds the secret which the job's nodes share"},
		{name: "join", value: text(&s.Join, checkJoin),
			usage: "`HOST:PORT` of the first node, where the launcher names none"},
		{name: "job", value: text(&s.Job, nil),
			usage: "`name` of the job, in place of the launcher's"},
		{name: "node-name", value: text(&s.NodeName, checkNodeName),
			usage: "`name` of this node, in place of the host name; each name gets its own daemon"},
		{name: "encrypt", value: optional(&s.Encrypt),
			usage: "put all links on TLS 1.3, or with =false none (unset: those that a router carries to a public address)"},
		{name: "round-once", value: boolean(&s.RoundOnce),
			usage: "round float16 and bfloat16 sums only once, also across nodes"},
		{name: "min-ranks", value: count(&s.MinRanks, MaxRanks),
			usage: "go on after a loss while this many ranks are left (0: a loss is an error)"},
		{name: "streams", value: count(&s.Streams, MaxStreams),
			usage: "connections to each peer for large tensors, at most 8 (0: by the node's cores and ports)"},
		{name: "transport", value: choice(&s.Transport, "auto", "rdma", "tcp"),
			usage: "`transport` between nodes: auto takes RDMA where it works, rdma fails where it does not, or tcp"},
		{name: "rdma-device", value: text(&s.RDMADevice, nil),
			usage: "`list` of the RDMA devices or ports to use, such as mlx5_0,mlx5_1:1; ^ excludes"},
		{name: "rdma-gid-index", value: number(&s.RDMAGIDIndex, -1, math.MaxUint8),
			usage: "entry of each RDMA port's GID table to use (-1: find it)"},
		{name: "rdma-traffic-class", value: count(&s.RDMATrafficClass, math.MaxUint8),
			usage: "traffic class of RoCE packets, which is four times the DSCP (0: NCCL's)"},
		{name: "rdma-service-level", value: number(&s.RDMAServiceLevel, -1, MaxServiceLevel),
			usage: "service level of RDMA packets (-1: NCCL's, or else 0)"},
		{name: "rdma-pkey-index", value: number(&s.RDMAPKeyIndex, -1, MaxPKeyIndex),
			usage: "entry of each InfiniBand port's table of partition keys to use (-1: NCCL's, or else 0)"},
		{name: "log-level", value: choice(&s.LogLevel, "warn", "debug", "info", "error"),
			usage: "`level`: debug, info, warn or error"},
		{name: "log-format", value: choice(&s.LogFormat, "text", "json"),
			usage: "`format`: text or json"},
		{name: "trace", value: text(&s.Trace, nil),
			usage: "write a timeline for Perfetto to this `file`"},
		{name: "report", value: text(&s.Report, checkReport),
			usage: "keep the job's report in this `file`: a page for .html, or data for .json"},
		{name: "metrics", value: text(&s.Metrics, checkListenAddress),
			usage: "serve Prometheus metrics on `[HOST]:PORT`"},
		{name: "binary", value: text(&s.Binary, nil),
			usage: "`file` of the ringd program that is started as the daemon"},
		{name: "gpu-path", value: choice(&s.GPUPath, "staged", "peer"),
			usage: "`path` between a node's GPUs: staged or peer"},
		{name: "devices", value: text(&s.Devices, nil),
			usage: "`list` of the GPUs that a node's ranks take in turn, such as 1,3"},
		{name: "replace-backend", value: boolean(&s.ReplaceBackend),
			usage: "carry the CPU collectives of a PyTorch or JAX program, and the large ones of an MPI program"},
		{name: "compress", value: choice(&s.Compress, "none", "bf16", "int8"),
			usage: "`format` to which a PyTorch program's gradients are rounded between nodes: bf16 or int8"},
		{name: "watch", value: boolean(&s.Watch),
			usage: "let a program keep NCCL, Gloo or MPI, and give it ringd's faults and diagnosis"},
		{name: "watch-compare", value: choice(&s.WatchCompare, "behind", "before"),
			usage: "`when` the ranks compare a watched call: behind its launch, or before it"},
		{name: "call-sites", value: boolean(&s.CallSites),
			usage: "note the line of Python that starts each asynchronous collective, for a mismatch to show"},
	}
}
