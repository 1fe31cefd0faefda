// Package env tells a process who it is, from the variables that its launcher set.
// It knows Slurm, Open MPI, Hydra, MVAPICH, Flux, PALS, PMIx, torchrun and ringd run, and does no I/O.
package env

import (
	"fmt"
	"slices"
	"strings"
)

// Identity is what the variables say about one process of a job.
type Identity struct {
	// Launcher is "ringd", "torchrun", "plain" (RANK and WORLD_SIZE), "openmpi", "hydra", "mvapich",
	// "flux", "pals", "pmi", "pmix", "slurm" or "none".
	Launcher string
	// Size is 0 where the launcher tells it only over PMI or PMIx, as prterun and Hydra's -pmi-port do.
	Rank, Size int
	// LocalRank is -1 and LocalSize is 0 where the launcher does not say.
	LocalRank, LocalSize int
	// Hosts lists the nodes that run ranks, or is nil where the launcher does not say.
	Hosts []string
	// Launch tells this start of the ranks from others, as far as the variables do. Under Open MPI it
	// holds for this node only.
	Launch string
	// Allocation names the surrounding Slurm job (cluster, job id, restart count), whatever the launcher.
	Allocation      string
	AllocationHosts []string
	// MasterAddr and MasterPort repeat MASTER_ADDR and MASTER_PORT.
	MasterAddr, MasterPort string
	// Used and Ignored hold NAME=value for the variables that gave rank and size, and for those that lost.
	Used, Ignored []string
	// Warnings describe what is probably not what the user meant.
	Warnings []string
}

// Detect reads the identity through lookup, usually os.LookupEnv. An empty variable counts as unset.
// A process with no launcher is rank 0 of 1. A bad value is an error that names its variable.
func Detect(lookup func(string) (string, bool)) (Identity, error) {
	vars := variables(lookup)
	present := slices.DeleteFunc(slices.Clone(families), func(f *family) bool { return !f.isPresent(vars) })
	winner, id, err := choose(vars, innermost(vars, present))
	if err != nil {
		return Identity{}, err
	}
	if winner != nil {
		id.Used = vars.show(winner.layoutVariables()...)
	}
	id.MasterAddr, id.MasterPort = vars.get("MASTER_ADDR"), vars.get("MASTER_PORT")
	id.Allocation, id.AllocationHosts, err = readAllocation(vars)
	if err != nil {
		return Identity{}, err
	}
	for _, f := range families {
		if !slices.Contains(present, f) && f != slurm {
			continue
		}
		for _, entry := range vars.show(slices.Concat(f.rank, f.size)...) {
			if f != winner && !slices.Contains(id.Used, entry) && !slices.Contains(id.Ignored, entry) {
				id.Ignored = append(id.Ignored, entry)
			}
		}
	}
	if winner == nil {
		id.Warnings = warnAlone(vars)
	}
	return id, nil
}

// choose takes the first candidate, unless that one only repeats what a later one says.
func choose(vars variables, candidates []*family) (*family, Identity, error) {
	if len(candidates) == 0 {
		return nil, Identity{Launcher: "none", Size: 1, LocalSize: 1}, nil
	}
	first := candidates[0]
	id, err := first.read(vars)
	if first != plain && first != barePMI && first != pals {
		return first, id, err
	}
	next, other, otherErr := choose(vars, candidates[1:])
	if next == nil || otherErr != nil {
		return first, id, err
	}
	_, rankText := vars.first(first.rank)
	_, sizeText := vars.first(first.size)
	sameRank := rankText == fmt.Sprint(other.Rank)
	sameSize := sizeText == fmt.Sprint(other.Size)
	switch {
	case first == pals && (next != slurm || !sameSize):
	case err == nil && id.Size == 1 && other.Size != 1:
		id.Warnings = append(id.Warnings, fmt.Sprintf("%s make this process run alone, although %s started it (%s). "+
			"Unset them, unless each is to be a job of its own", strings.Join(vars.show(slices.Concat(first.rank, first.size)...), " and "),
			other.Launcher, strings.Join(vars.show(slices.Concat(next.rank, next.size[:1])...), ", ")))
	case sameRank && (sameSize || sizeText == "" || (other.Size == 0 && vars.get("PMI_PORT") != "")):
		return next, other, nil
	case err == nil && sameSize && first != plain:
		// All ranks must choose alike, so only the size, which all share, may decide.
		return next, other, nil
	case err == nil && sameSize:
		id.Warnings = append(id.Warnings, fmt.Sprintf(
			"RANK=%d wins, but %s made this process rank %d of the same size: set RANK in each task, or not at all",
			id.Rank, other.Launcher, other.Rank))
	}
	return first, id, err
}

func warnAlone(vars variables) []string {
	var warnings []string
	if tasks := vars.get("SLURM_NTASKS"); tasks != "" && tasks != "1" {
		warnings = append(warnings, fmt.Sprintf(
			"SLURM_NTASKS=%.20q, but srun did not start this process, so it runs alone: put srun before the command", tasks))
	}
	if size := vars.get("WORLD_SIZE"); size != "" && size != "1" {
		warnings = append(warnings, fmt.Sprintf("WORLD_SIZE=%.20q, but RANK is not set, so this process runs alone", size))
	}
	return warnings
}
