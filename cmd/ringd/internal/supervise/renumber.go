package supervise

import (
	"errors"
	"strconv"
	"strings"

	"github.com/ringd/ringd/internal/wire"
)

// environAt returns the variables of a rank under --spares. To it, the nodes that hold ranks are the whole launch.
func (s *supervisor) environAt(t *task, place *wire.Place) ([]string, error) {
	if place.Node < 0 || place.Node >= len(place.Ranks) {
		return nil, errors.New("the daemon has ordered a rank on no node")
	}
	j := t.job
	j.Generation, j.Hosts = place.Restarts+1, place.Hosts
	j.Rank, j.Size = sum(place.Ranks[:place.Node])+place.LocalRank, sum(place.Ranks)
	j.LocalRank, j.LocalSize = place.LocalRank, place.Ranks[place.Node]
	gpuTurn := j.LocalRank
	if s.oneMachine {
		gpuTurn = t.job.Rank
	}
	child, err := s.childEnviron(j, t.settings, gpuTurn, place.Master, strconv.Itoa(masterPort(j.ID, place.Restarts)))
	if err != nil {
		return nil, err
	}
	var localRanks []int
	for local := range j.LocalSize {
		localRanks = append(localRanks, j.Rank-j.LocalRank+local)
	}
	child["GROUP_RANK"], child["GROUP_WORLD_SIZE"] = strconv.Itoa(place.Node), strconv.Itoa(len(place.Ranks))
	// Frameworks prefer these to torch's, where they find them.
	for names, value := range map[string]string{
		"SLURM_PROCID OMPI_COMM_WORLD_RANK PMI_RANK PMIX_RANK MV2_COMM_WORLD_RANK ROLE_RANK":                               child["RANK"],
		"SLURM_NTASKS SLURM_NPROCS SLURM_STEP_NUM_TASKS OMPI_COMM_WORLD_SIZE PMI_SIZE MV2_COMM_WORLD_SIZE ROLE_WORLD_SIZE": child["WORLD_SIZE"],
		"SLURM_LOCALID OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_NODE_RANK MPI_LOCALRANKID MV2_COMM_WORLD_LOCAL_RANK":     child["LOCAL_RANK"],
		"SLURM_NTASKS_PER_NODE OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS MV2_COMM_WORLD_LOCAL_SIZE":                       child["LOCAL_WORLD_SIZE"],
		"SLURM_NODEID NODE_RANK":                                child["GROUP_RANK"],
		"SLURM_NNODES SLURM_JOB_NUM_NODES SLURM_STEP_NUM_NODES": child["GROUP_WORLD_SIZE"],
		"SLURM_NODELIST SLURM_JOB_NODELIST SLURM_STEP_NODELIST": strings.Join(place.Hosts, ","),
		"SLURM_TASKS_PER_NODE SLURM_STEP_TASKS_PER_NODE":        commaList(place.Ranks),
		"SLURM_GTIDS": commaList(localRanks),
	} {
		for name := range strings.FieldsSeq(names) {
			if _, isSet := child[name]; isSet {
				child[name] = value
			}
		}
	}
	return child.sealed(), nil
}

func sum(numbers []int) (total int) {
	for _, number := range numbers {
		total += number
	}
	return total
}

func commaList(numbers []int) string {
	var words []string
	for _, number := range numbers {
		words = append(words, strconv.Itoa(number))
	}
	return strings.Join(words, ",")
}
