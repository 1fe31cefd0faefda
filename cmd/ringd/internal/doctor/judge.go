package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/ringd/ringd/internal/wire"
)

// node is one host's ranks, ascending.
type node []Facts

func (n node) host() string { return n[0].Host }

// byNode returns the nodes in ring order.
func byNode(ranks []Facts) (nodes []node) {
	places := map[string]int{}
	for _, rank := range ranks {
		place, known := places[rank.Host]
		if !known {
			place = len(nodes)
			places[rank.Host], nodes = place, append(nodes, nil)
		}
		nodes[place] = append(nodes[place], rank)
	}
	return nodes
}

// Judge reports on the facts of all ranks, in rank order.
func Judge(ranks []Facts, jobID string) *Findings {
	f, nodes := new(Findings), byNode(ranks)
	f.fact("launcher", "%s: ranks %d, nodes %d, job %s", ranks[0].Launcher, len(ranks), len(nodes), jobID)
	if ranks[0].Launcher == "none" {
		f.warn("", "no launcher started this process, so only this machine was examined", "run it as you would the job: srun -N2 ringd doctor")
	}
	f.judgeNodes(nodes)
	f.judgeLinks(nodes)
	return f
}

// JudgeAlone reports on a rank that could not reach the others.
func JudgeAlone(rank Facts, jobID string, seeds []string) *Findings {
	f := new(Findings)
	f.fact("launcher", "%s: rank %d, on %s", rank.Launcher, rank.Rank, rank.Host)
	if jobID != "" {
		f.fact("job", "%s", jobID)
	}
	if len(seeds) > 0 {
		f.fact("first peer", "%s", wire.HostList(seeds))
	}
	f.judgeNodes([]node{{rank}})
	return f
}

func (f *Findings) judgeNodes(nodes []node) {
	// Nodes that have formed a group have the same secret, so one speaks for all.
	if first := nodes[0][0]; first.Fingerprint != "" {
		f.fact("secret", "%s, fingerprint %s", first.Secret, first.Fingerprint)
	} else if first.Secret != "" {
		f.fact("secret", "%s", first.Secret)
	}
	for _, n := range nodes {
		for _, rank := range n {
			for _, warning := range rank.Warnings {
				what, remedy := Advise(warning, "compare the launcher's options with what ringd env shows")
				f.warn(n.host(), what, remedy)
			}
		}
		f.judgeAddresses(n)
		if slices.ContainsFunc(n, func(rank Facts) bool { return rank.PidNamespace != n[0].PidNamespace && rank.Launcher != "ringd" }) {
			f.warn(n.host(), "the ranks have pid namespaces of their own, so the daemon dies with the rank that started it",
				"put ringd run before the container's command")
		}
	}
	f.judgePorts(nodes)
	for _, n := range nodes {
		f.judgeCPUs(n)
	}
	if !slices.ContainsFunc(slices.Concat(nodes...), func(rank Facts) bool { return rank.GPU != nil || rank.GPUError != "" }) {
		f.fact("gpus", "none: there is no NVIDIA driver")
		return
	}
	for _, n := range nodes {
		f.judgeGPUs(n)
	}
}

func (f *Findings) judgeAddresses(n node) {
	switch first := n[0]; {
	case first.AddressError != "":
		f.Problem(n.host(), first.AddressError, "give --interface a name or a CIDR that every node has; ip -br addr lists them")
	case len(first.Addresses) > 0:
		f.fact("addresses", "%s: %s", n.host(), strings.Join(first.Addresses, ", "))
	case first.Fingerprint != "":
		f.warn(n.host(), "there is no address but loopback", "bring a network interface up, unless all nodes are on this machine")
	}
}

func (f *Findings) judgeCPUs(n node) {
	var all []int
	var bindings []string
	ranksOn := map[string][]int{}
	for _, rank := range n {
		binding := wire.Ranges(rank.CPUs)
		if ranksOn[binding] == nil {
			bindings = append(bindings, binding)
		}
		all, ranksOn[binding] = append(all, rank.CPUs...), append(ranksOn[binding], rank.Rank)
	}
	cpus := len(slices.Compact(slices.Sorted(slices.Values(all))))
	if cpus == 0 {
		f.fact("cpus", "%s: unknown", n.host())
		return
	}
	var described []string
	for _, binding := range bindings {
		described = append(described, fmt.Sprintf("%s on CPU %s", wire.RankList(ranksOn[binding]), binding))
	}
	f.fact("cpus", "%s: %s", n.host(), strings.Join(described, "; "))

	crowded := slices.IndexFunc(n, func(rank Facts) bool { return len(ranksOn[wire.Ranges(rank.CPUs)]) > len(rank.CPUs) })
	if crowded >= 0 {
		f.warn(n.host(), fmt.Sprintf("%d ranks share CPU %s, so each call waits for the scheduler", len(ranksOn[wire.Ranges(n[crowded].CPUs)]), wire.Ranges(n[crowded].CPUs)),
			"start fewer ranks per node, or give each a core: srun --cpus-per-task=1 --cpu-bind=cores, mpirun --bind-to core")
	}
}

func (f *Findings) judgeGPUs(n node) {
	var owners []Facts
	for _, rank := range n {
		if rank.GPUError != "" {
			what, remedy := Advise(rank.GPUError, "check --devices and CUDA_VISIBLE_DEVICES")
			f.warn(n.host(), what, remedy)
		}
		if rank.GPU != nil {
			owners = append(owners, rank)
			f.fact("gpus", "%s: rank %d takes %v, of %d that it sees", n.host(), rank.Rank, rank.GPU.Info, len(rank.Visible))
		}
	}
	if len(owners) == 0 {
		f.fact("gpus", "%s: none", n.host())
		return
	}
	for i, rank := range owners {
		if slices.ContainsFunc(owners[:i], func(other Facts) bool { return other.GPU.UUID == rank.GPU.UUID }) {
			f.warn(n.host(), "several ranks take the same GPU, and will take turns on it", "ask for a GPU per rank (--gpus-per-node), or start fewer ranks per node")
		}
	}
	obstacle, remedy := peerObstacle(owners)
	switch wanted := n[0].GPUPath == "peer"; {
	case len(owners) == 1:
		f.fact("gpu path", "%s: staged, through pinned host memory", n.host())
	case obstacle != "":
		f.fact("gpu path", "%s: staged, through pinned host memory, because %s", n.host(), obstacle)
		if wanted {
			f.warn(n.host(), "--gpu-path peer will fall back to the staged path: "+obstacle, remedy)
		}
	case wanted:
		f.fact("gpu path", "%s: peer, if it passes its probe in the first all-reduce", n.host())
	default:
		f.fact("gpu path", "%s: staged, through pinned host memory; the GPUs would allow --gpu-path peer", n.host())
	}
}

func peerObstacle(owners []Facts) (obstacle, remedy string) {
	for _, rank := range owners {
		for _, other := range owners {
			switch theirs := other.GPU.UUID; {
			case theirs == rank.GPU.UUID:
			case !slices.Contains(rank.Visible, theirs):
				return "the ranks do not see each other's GPUs", "use --gpus-per-node, and neither --gpus-per-task nor ringd run --bind-gpu"
			case !slices.Contains(rank.GPU.Peers, theirs):
				return "the driver has no direct path between the GPUs", "pick GPUs that nvidia-smi topo -p2p r shows as linked, with --devices; or leave --gpu-path out"
			}
		}
	}
	return "", ""
}

// judgePorts says once what holds for many nodes.
func (f *Findings) judgePorts(nodes []node) {
	hosts := map[string][]string{}
	for _, n := range nodes {
		if text := cmp.Or(strings.Join(n[0].RDMA, ", "), n[0].NoRDMA); text != "" {
			hosts[text] = append(hosts[text], n.host())
		}
	}
	for _, text := range slices.Sorted(maps.Keys(hosts)) {
		f.fact("rdma", "%s: %s", wire.HostList(hosts[text]), text)
	}
}
