package rdma

import (
	"cmp"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

// Choice is what the user has asked for, or else what the site has told NCCL.
type Choice struct {
	// Devices lists names, or NAME:PORT, each of which a leading "^" turns into an exclusion.
	Devices string
	// GIDIndex is negative where it is to be found.
	GIDIndex                              int
	PKeyIndex, ServiceLevel, TrafficClass int
	// Off says that the node keeps to TCP.
	Off bool

	// These are NCCL's. hcas counts without Devices, and roceGIDIndex without GIDIndex.
	hcas         string
	roceGIDIndex *int
	// adaptive says whether switches route adaptively. Unless it is set, InfiniBand's are taken to.
	adaptive *int
}

// Choose reads NCCL's settings where NCCL does: in the environment, the user's file and the site's, in that order.
func Choose(s settings.Settings) Choice {
	return choiceOf(s, ncclSettings(os.Getenv, cmp.Or(os.Getenv("NCCL_CONF_FILE"), filepath.Join(os.Getenv("HOME"), ".nccl.conf")), "/etc/nccl.conf"))
}

func ncclSettings(getenv func(string) string, paths ...string) func(name string) string {
	inFiles := map[string]string{}
	for _, path := range paths {
		text, _ := os.ReadFile(path) // most sites have none
		for line := range strings.Lines(string(text)) {
			name, value, _ := strings.Cut(line, "=")
			inFiles[name] = cmp.Or(inFiles[name], strings.TrimSpace(value))
		}
	}
	return func(name string) string { return cmp.Or(getenv(name), inFiles[name]) }
}

func choiceOf(s settings.Settings, nccl func(name string) string) Choice {
	// A value that is out of range is NCCL's to complain of.
	number := func(name string, most int) *int {
		if n, err := strconv.ParseInt(nccl(name), 0, 32); err == nil && n >= 0 && int(n) <= most {
			return new(int(n))
		}
		return nil
	}
	either := func(own, unset int, name string, most int) int {
		if own != unset {
			return own
		}
		return *cmp.Or(number(name, most), new(0))
	}
	disabled := *cmp.Or(number("NCCL_IB_DISABLE", math.MaxInt32), new(0)) != 0
	return Choice{
		Devices: s.RDMADevice, hcas: nccl("NCCL_IB_HCA"),
		GIDIndex: s.RDMAGIDIndex, roceGIDIndex: number("NCCL_IB_GID_INDEX", maxGIDs-1),
		PKeyIndex:    either(s.RDMAPKeyIndex, -1, "NCCL_IB_PKEY", settings.MaxPKeyIndex),
		ServiceLevel: either(s.RDMAServiceLevel, -1, "NCCL_IB_SL", settings.MaxServiceLevel),
		TrafficClass: either(s.RDMATrafficClass, 0, "NCCL_IB_TC", math.MaxUint8),
		Off:          s.Transport == "tcp" || s.Encrypt == settings.On || (s.Transport == "auto" && disabled),
		adaptive:     number("NCCL_IB_ADAPTIVE_ROUTING", math.MaxInt32),
	}
}

// leftOutBy returns the setting that excludes a port, or nothing.
func (c Choice) leftOutBy(port wire.Port) string {
	switch {
	case c.Devices != "" && !listAllows(c.Devices, port):
		return "--rdma-device"
	case c.Devices == "" && !ncclListAllows(c.hcas, port):
		return "NCCL_IB_HCA"
	}
	return ""
}

func listAllows(list string, port wire.Port) bool {
	included, anyIncluded := false, false
	for entry := range strings.SplitSeq(list, ",") {
		name, excludes := strings.CutPrefix(strings.TrimSpace(entry), "^")
		matches := name == port.Device || name == port.String()
		if excludes && matches {
			return false
		}
		included, anyIncluded = included || matches, anyIncluded || (name != "" && !excludes)
	}
	return included || !anyIncluded
}

// ncclListAllows reads NCCL's form: "^" turns the whole list round, and its names are prefixes unless "=" comes next.
func ncclListAllows(list string, port wire.Port) bool {
	list, excludes := strings.CutPrefix(list, "^")
	list, isExact := strings.CutPrefix(list, "=")
	for entry := range strings.SplitSeq(list, ",") {
		name, rest, _ := strings.Cut(entry, ":")
		number, _, _ := strings.Cut(rest, ":")
		named := name == port.Device || (!isExact && name != "" && strings.HasPrefix(port.Device, name))
		if named && (number == "" || number == strconv.Itoa(port.Number)) {
			return !excludes
		}
	}
	return excludes || list == ""
}
