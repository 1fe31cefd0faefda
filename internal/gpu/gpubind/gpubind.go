// Package gpubind decides which GPU a rank takes. It never calls CUDA.
package gpubind

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Variable is where CUDA reads which GPUs a process may see.
const Variable = "CUDA_VISIBLE_DEVICES"

// Uncounted stands for the number of devices where CUDA was not asked.
const Uncounted = -1

// Device is a rank's GPU.
type Device struct {
	// Ordinal is its number in this process, or -1 if there is no GPU.
	Ordinal int
	// Visible is the CUDA_VISIBLE_DEVICES that shows this GPU alone, or none.
	Visible string
}

var cpu = Device{Ordinal: -1}

// Pick hands the visible GPUs to a node's ranks in turn, and starts over if there are more ranks.
// count is what CUDA reports in this process, or Uncounted. list, if not empty, holds the ordinals to
// hand out, such as "1,3". localRank is -1 if unknown.
func Pick(localRank int, lookup func(string) (string, bool), count int, list string) (Device, error) {
	ordinals, err := parseList(list)
	if err != nil {
		return cpu, err
	}
	visible := visibleDevices(lookup, count)
	if len(visible) == 0 {
		return cpu, nil
	}
	if ordinals == nil {
		for ordinal := range visible {
			ordinals = append(ordinals, ordinal)
		}
	}
	if highest := slices.Max(ordinals); highest >= len(visible) {
		return cpu, fmt.Errorf("the device list %.80q names GPU %d, but this process sees %d: number them from 0, as %s shows them",
			list, highest, len(visible), Variable)
	}
	if localRank < 0 && len(ordinals) > 1 {
		return cpu, errors.New("cannot choose a GPU: the launcher gives no local rank; set LOCAL_RANK or " + Variable + " in each task")
	}
	ordinal := ordinals[max(localRank, 0)%len(ordinals)]
	return Device{ordinal, visible[ordinal]}, nil
}

func parseList(list string) ([]int, error) {
	if strings.TrimSpace(list) == "" {
		return nil, nil
	}
	var ordinals []int
	for entry := range strings.SplitSeq(list, ",") {
		ordinal, err := strconv.ParseUint(strings.TrimSpace(entry), 10, 16)
		if err != nil {
			return nil, fmt.Errorf("the device list %.80q is not a list of numbers such as 1,3", list)
		}
		ordinals = append(ordinals, int(ordinal))
	}
	return ordinals, nil
}

// visibleDevices returns how CUDA_VISIBLE_DEVICES names each ordinal. As in CUDA, a bad entry ends the list.
func visibleDevices(lookup func(string) (string, bool), count int) []string {
	var names []string
	text, isSet := lookup(Variable)
	if !isSet {
		if count == Uncounted {
			count = countDeviceFiles("/dev")
		}
		for ordinal := range count {
			names = append(names, strconv.Itoa(ordinal))
		}
		return names
	}
	for entry := range strings.SplitSeq(text, ",") {
		entry = strings.TrimSpace(entry)
		_, err := strconv.ParseUint(entry, 10, 16)
		if len(names) == count || err != nil && !strings.HasPrefix(entry, "GPU-") && !strings.HasPrefix(entry, "MIG-") {
			break
		}
		names = append(names, entry)
	}
	return names
}

// countDeviceFiles counts the GPUs that this process may open. A device cgroup, as Slurm's, denies the others.
func countDeviceFiles(folder string) int {
	paths, _ := filepath.Glob(filepath.Join(folder, "nvidia[0-9]*")) // fails only on a bad pattern
	return len(slices.DeleteFunc(paths, func(path string) bool { return unix.Access(path, unix.R_OK|unix.W_OK) != nil }))
}
