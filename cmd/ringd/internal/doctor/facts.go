// Package doctor examines a launch from inside, and says what would make it fail or run slowly.
package doctor

import (
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/data/rdma"
	"github.com/ringd/ringd/internal/gpu"
	"github.com/ringd/ringd/internal/gpu/gpubind"
	"github.com/ringd/ringd/internal/job"
	"github.com/ringd/ringd/internal/netaddr"
	"github.com/ringd/ringd/internal/settings"
)

// Facts is what one rank finds out by itself, so also when the group cannot form.
type Facts struct {
	Rank     int
	Host     string
	Launcher string
	Warnings []string
	// Addresses are those that the node offers, best first.
	Addresses    []string
	AddressError string
	// RDMA describes the ports that the node would use, and NoRDMA says why there is none.
	RDMA   []string
	NoRDMA string
	// Secret says where it came from. Nodes with the same secret have the same Fingerprint.
	Secret, Fingerprint string
	CPUs                []int
	// PidNamespace is empty where /proc does not say.
	PidNamespace string
	// GPU is the one that the rank would take, out of Visible. GPUError says why there is none, if there is a driver.
	GPU      *gpu.Surveyed
	Visible  []gpu.UUID
	GPUError string
	GPUPath  string
	// Link is set on each node's first rank, once it has been measured.
	Link *Link
}

// Examine gathers a rank's facts. The job is the zero one if it could not be resolved.
func Examine(id env.Identity, j job.Job, s settings.Settings) Facts {
	f := Facts{Rank: id.Rank, Host: s.Host(), Launcher: id.Launcher, Warnings: append(settings.Misspelt(os.Environ()), id.Warnings...), GPUPath: s.GPUPath}
	localRank := id.LocalRank
	if j.ID != "" {
		f.Rank, localRank = j.Rank, j.LocalRank
	}
	if !j.OneNode {
		f.findAddresses(s)
		f.findPorts(s)
	}
	f.findSecret(id, j, s)
	f.findCPUs()
	f.PidNamespace, _ = os.Readlink("/proc/self/ns/pid")
	f.findGPU(localRank, s)
	return f
}

func (f *Facts) findAddresses(s settings.Settings) {
	addresses, err := netaddr.Local(s.Interface)
	if err != nil {
		f.AddressError = err.Error()
	}
	for _, address := range addresses {
		f.Addresses = append(f.Addresses, address.String())
	}
}

func (f *Facts) findPorts(s settings.Settings) {
	choice := rdma.Choose(s)
	if choice.Off {
		f.NoRDMA = "is set to TCP"
		return
	}
	found := rdma.System.Inventory(choice)
	for _, port := range found.Ports(unix.CPUSet{}, unix.CPUSet{}) {
		layer := "RoCE"
		if port.InfiniBand {
			layer = "InfiniBand"
		}
		f.RDMA = append(f.RDMA, fmt.Sprintf("%v (%s, %d Gbit/s, GID %d in %s)", port, layer, port.Gigabits, port.GIDIndex, port.Subnet))
	}
	if len(f.RDMA) == 0 {
		f.NoRDMA = found.Lack()
	}
}

func (f *Facts) findSecret(id env.Identity, j job.Job, s settings.Settings) {
	switch {
	case j.ID == "":
		return
	case j.OneNode:
		f.Secret = "none is needed: a job on one node opens no port"
		return
	case id.Launcher == "ringd":
		f.Secret = "from ringd run"
	case strings.HasPrefix(j.ID, "unique/"):
		f.Secret = "made for this launch and passed on by the launcher"
	case strings.TrimSpace(s.Secret) != "":
		f.Secret = "from RINGD_SECRET"
	case s.SecretFile != "":
		f.Secret = "from " + s.SecretFile
	case j.SharesSecret:
		f.Secret = "from ~/.ringd/secret, or rank 0's through the launcher if the nodes' differ"
	default:
		f.Secret = "from ~/.ringd/secret"
	}
	// Two bytes tell secrets apart, and are too few to confirm a guess with.
	mac := hmac.New(sha256.New, j.Secret)
	mac.Write([]byte("ringd doctor"))
	f.Fingerprint = fmt.Sprintf("%x", mac.Sum(nil)[:2])
}

func (f *Facts) findCPUs() {
	var set unix.CPUSet
	_ = unix.SchedGetaffinity(0, &set) // an empty set is reported as unknown
	for cpu := 0; len(f.CPUs) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			f.CPUs = append(f.CPUs, cpu)
		}
	}
}

func (f *Facts) findGPU(localRank int, s settings.Settings) {
	all, err := gpu.Survey()
	if errors.Is(err, gpu.ErrNoDriver) && os.Getenv(gpubind.Variable) == "" {
		return
	}
	picked := gpubind.Device{Ordinal: -1}
	if err == nil {
		picked, err = gpubind.Pick(localRank, os.LookupEnv, len(all), s.Devices)
	}
	if err != nil {
		f.GPUError = err.Error()
	} else if picked.Ordinal >= 0 {
		f.GPU = &all[picked.Ordinal]
	}
	for _, visible := range all {
		f.Visible = append(f.Visible, visible.UUID)
	}
}
