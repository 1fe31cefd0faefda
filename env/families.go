package env

import (
	"fmt"
	"slices"
	"strings"
)

// A family is the variables of one launcher. Every value of an identity comes from the same family.
type family struct {
	launcher string
	// Of rank and size, the first variable that is set counts.
	rank, size           []string
	localRank, localSize string
	// launch holds the variables that tell one start of the ranks from another.
	launch []string
	// marks, if given, holds variables of which one must be set besides the rank.
	marks []string
}

var (
	wrapper = &family{launcher: "ringd", rank: []string{"RINGD_TASK_RANK"}, size: []string{"RINGD_TASK_SIZE"},
		localRank: "RINGD_TASK_LOCAL_RANK", localSize: "RINGD_TASK_LOCAL_SIZE", launch: []string{"RINGD_TASK_JOB"}}
	torchrun = &family{launcher: "torchrun", rank: []string{"RANK"}, size: []string{"WORLD_SIZE"},
		localRank: "LOCAL_RANK", localSize: "LOCAL_WORLD_SIZE",
		launch: []string{"TORCHELASTIC_RUN_ID"}, marks: []string{"TORCHELASTIC_RUN_ID"}}
	plain = &family{launcher: "plain", rank: []string{"RANK"}, size: []string{"WORLD_SIZE"},
		localRank: "LOCAL_RANK", localSize: "LOCAL_WORLD_SIZE"}
	openMPI = &family{launcher: "openmpi", rank: []string{"OMPI_COMM_WORLD_RANK"}, size: []string{"OMPI_COMM_WORLD_SIZE"},
		localRank: "OMPI_COMM_WORLD_LOCAL_RANK", localSize: "OMPI_COMM_WORLD_LOCAL_SIZE",
		// Open MPI 4 has only 16 bits of namespace per mpirun; the server's address makes it unique.
		launch: []string{"PMIX_NAMESPACE", "PMIX_SERVER_URI2", "PMIX_SERVER_URI4"}}
	hydra = &family{launcher: "hydra", rank: []string{"PMI_RANK", "PMI_ID"}, size: []string{"PMI_SIZE"},
		localRank: "MPI_LOCALRANKID", localSize: "MPI_LOCALNRANKS", marks: []string{"MPI_LOCALRANKID", "MPI_LOCALNRANKS"}}
	mvapich = &family{launcher: "mvapich", rank: []string{"MV2_COMM_WORLD_RANK"}, size: []string{"MV2_COMM_WORLD_SIZE"},
		localRank: "MV2_COMM_WORLD_LOCAL_RANK", localSize: "MV2_COMM_WORLD_LOCAL_SIZE", launch: []string{"MPIRUN_ID"}}
	flux = &family{launcher: "flux", rank: []string{"FLUX_TASK_RANK"}, size: []string{"FLUX_JOB_SIZE"},
		localRank: "FLUX_TASK_LOCAL_ID", launch: []string{"FLUX_JOB_ID"}}
	pals = &family{launcher: "pals", rank: []string{"PALS_RANKID"}, size: []string{"PMI_SIZE"},
		localRank: "PALS_LOCAL_RANKID", localSize: "PALS_LOCAL_SIZE", launch: []string{"PALS_APID"}}
	barePMI = &family{launcher: "pmi", rank: []string{"PMI_RANK", "PMI_ID"}, size: []string{"PMI_SIZE"}}
	pmix    = &family{launcher: "pmix", rank: []string{"PMIX_RANK"}, size: []string{""}, launch: []string{"PMIX_NAMESPACE"}, marks: []string{"PMIX_NAMESPACE"}}
	slurm   = &family{launcher: "slurm", rank: []string{"SLURM_PROCID"}, size: []string{"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"},
		localRank: "SLURM_LOCALID", launch: []string{"SLURM_STEP_ID"}, marks: []string{"SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"}}
)

// families is in order of precedence: a launcher stands before those that it can run inside.
var families = []*family{wrapper, torchrun, plain, openMPI, hydra, mvapich, flux, pals, barePMI, pmix, slurm}

func (f *family) isPresent(vars variables) bool {
	_, rank := vars.first(f.rank)
	_, mark := vars.first(f.marks)
	if (f == slurm && !isInStep(vars)) || isSlurmPlugin(f, vars) {
		return false
	}
	return rank != "" && (f.marks == nil || mark != "")
}

func (f *family) layoutVariables() []string {
	return slices.Concat(f.rank, f.size[:1], []string{f.localRank, f.localSize})
}

// tellsSize reports whether the launcher can be asked for the size, over PMI or PMIx.
func (f *family) tellsSize(vars variables, rankName, rankText string) bool {
	overPMIx := (f == pmix || f == pals || f == barePMI) && vars.get("PMIX_NAMESPACE") != "" && vars.get("PMIX_RANK") == rankText
	return overPMIx || (rankName == "PMI_ID" && vars.get("PMI_PORT") != "")
}

func (f *family) read(vars variables) (Identity, error) {
	id := Identity{Launcher: f.launcher}
	rankName, rankText := vars.first(f.rank)
	sizeName, sizeText := vars.first(f.size)
	var err error
	id.Rank, err = vars.number(rankName, 0, 0)
	if err != nil {
		return id, err
	}
	if sizeText == "" && !f.tellsSize(vars, rankName, rankText) {
		return id, fmt.Errorf("%s=%s is set, but %s is not: set both or neither", rankName, rankText, f.size[0])
	}
	id.Size, err = vars.number(sizeName, 1, 0)
	if err != nil {
		return id, err
	}
	if id.Size > 0 && id.Rank >= id.Size {
		return id, fmt.Errorf("%s=%d is not below %s=%d", rankName, id.Rank, sizeName, id.Size)
	}
	id.LocalRank, err = vars.number(f.localRank, 0, -1)
	if err != nil {
		return id, err
	}
	id.LocalSize, err = vars.number(f.localSize, 1, 0)
	if err != nil {
		return id, err
	}
	var launch []string
	for _, name := range f.launch {
		if text := vars.get(name); text != "" {
			launch = append(launch, text)
		}
	}
	id.Launch = strings.Join(launch, "/")
	localSizeName := f.localSize
	switch f {
	case slurm:
		localSizeName = tasksPerNode
		err = readStep(vars, &id)
	case wrapper:
		id.Hosts, err = vars.hosts("RINGD_TASK_HOSTS")
	}
	switch {
	case err != nil:
	case id.LocalSize > 0 && id.LocalRank >= id.LocalSize:
		err = fmt.Errorf("%s=%d is not below the %d local ranks of %s", f.localRank, id.LocalRank, id.LocalSize, localSizeName)
	case id.Size > 0 && id.LocalSize > id.Size:
		err = fmt.Errorf("%s gives %d local ranks, more than %s=%d", localSizeName, id.LocalSize, sizeName, id.Size)
	}
	return id, err
}
