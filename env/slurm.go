package env

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"
)

const tasksPerNode = "SLURM_STEP_TASKS_PER_NODE"

// isPseudoStep knows the batch, interactive and extern steps, which srun did not start.
func isPseudoStep(step string) bool {
	n, err := strconv.ParseInt(step, 10, 64)
	return err == nil && (n < 0 || n > 0xfffffff0)
}

// readAllocation uses only the variables that hold under any launcher inside a Slurm job.
func readAllocation(vars variables) (name string, hosts []string, err error) {
	_, job := vars.first([]string{"SLURM_JOB_ID", "SLURM_JOBID"})
	if job == "" {
		return "", nil, nil
	}
	hosts, err = vars.hosts("SLURM_JOB_NODELIST")
	// The job id survives a requeue; the restart count does not.
	restarts := cmp.Or(vars.get("SLURM_RESTART_COUNT"), "0")
	return strings.Join([]string{"slurm", vars.get("SLURM_CLUSTER_NAME"), job, restarts}, "/"), hosts, err
}

func readStep(vars variables, id *Identity) (err error) {
	if id.Hosts, err = vars.hosts("SLURM_STEP_NODELIST"); err != nil {
		return err
	}
	node, err := vars.number("SLURM_NODEID", 0, -1)
	counts := vars.get(tasksPerNode)
	if err != nil || node < 0 || counts == "" {
		return err
	}
	if id.LocalSize, err = tasksOnNode(counts, node); err != nil {
		return fmt.Errorf("%s=%.80q has no count for SLURM_NODEID=%d: %w", tasksPerNode, counts, node, err)
	}
	return nil
}

// tasksOnNode reads one entry of a list such as "2(x3),1".
func tasksOnNode(counts string, node int) (int, error) {
	for run := range strings.SplitSeq(counts, ",") {
		tasksText, nodesText, repeated := strings.Cut(run, "(x")
		nodesText, closed := strings.CutSuffix(nodesText, ")")
		if !repeated {
			nodesText = "1"
		}
		tasks, tasksErr := strconv.Atoi(tasksText)
		nodes, nodesErr := strconv.Atoi(nodesText)
		if tasksErr != nil || nodesErr != nil || repeated != closed || tasks < 1 || nodes < 1 {
			return 0, errors.New("want a list such as 2(x3),1")
		}
		if node < nodes {
			return tasks, nil
		}
		node -= nodes
	}
	return 0, errors.New("the list is too short")
}
