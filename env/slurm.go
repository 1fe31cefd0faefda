package env

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const tasksPerNode = "SLURM_STEP_TASKS_PER_NODE"

// isInStep is false in the batch, interactive and extern steps, which srun did not start. A batch job that was
// submitted from inside a step has that step's variables too, but its own node and its own list of tasks.
func isInStep(vars variables) bool {
	if step, err := strconv.ParseInt(vars.get("SLURM_STEP_ID"), 10, 64); err == nil && (step < 0 || step > 0xfffffff0) {
		return false
	}
	if vars.get("ENVIRONMENT") != "BATCH" || vars.get("SLURM_GTIDS") != "0" {
		return true
	}
	var step Identity
	if readStep(vars, &step) != nil {
		return true // Detect then reads the step again, and reports the bad value
	}
	node := vars.get("SLURMD_NODENAME")
	return step.LocalSize <= 1 && (node == "" || step.Hosts == nil || slices.Contains(step.Hosts, node))
}

// isSlurmPlugin reports whether a family's variables come from srun's own --mpi plugin, and so only repeat a step.
func isSlurmPlugin(f *family, vars variables) bool {
	switch f {
	case pals:
		return vars.get("PALS_APID") == vars.get("SLURM_JOB_ID")+"."+vars.get("SLURM_STEP_ID") || isLeftOver(vars, vars.get("PALS_APID"))
	case pmix:
		return strings.HasPrefix(vars.get("PMIX_NAMESPACE"), "slurm.pmix.") && vars.get("SLURM_JOB_ID") != ""
	case barePMI:
		return isLeftOver(vars, vars.get("PMI_JOBID")) || isLeftOver(vars, vars.get("PALS_APID"))
	}
	return false
}

// isLeftOver reports whether a name has Slurm's form JOB.STEP, and is not that of the step which this process is in.
func isLeftOver(vars variables, name string) bool {
	job, step, isStep := strings.Cut(name, ".")
	_, jobErr := strconv.ParseUint(job, 10, 32)
	_, stepErr := strconv.ParseUint(step, 10, 32)
	return isStep && jobErr == nil && stepErr == nil && vars.get("SLURM_JOB_ID") != "" && (job != vars.get("SLURM_JOB_ID") || !isInStep(vars))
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
	id.Hosts, err = vars.hosts("SLURM_STEP_NODELIST")
	if err != nil {
		return err
	}
	node, err := vars.number("SLURM_NODEID", 0, -1)
	counts := vars.get(tasksPerNode)
	if err != nil || node < 0 || counts == "" {
		return err
	}
	id.LocalSize, err = tasksOnNode(counts, node)
	if err != nil {
		return fmt.Errorf("%s=%.80q has no count for SLURM_NODEID=%d: %w", tasksPerNode, counts, node, err)
	}
	return nil
}

// AllocatedTasks returns how many tasks srun would start on each of the nodes of a Slurm job.
func AllocatedTasks(lookup func(string) (string, bool), nodes int) (tasks []int, err error) {
	vars := variables(lookup)
	counts := vars.get("SLURM_TASKS_PER_NODE")
	// In a job that has asked for no number of tasks, that list counts processors.
	if _, asked := vars.first([]string{"SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_GPU"}); asked == "" {
		return slices.Repeat([]int{1}, nodes), nil
	}
	for node := range nodes {
		count, err := tasksOnNode(counts, node)
		if err != nil {
			return nil, fmt.Errorf("SLURM_TASKS_PER_NODE=%.80q has no count for node %d of %d: %w", counts, node+1, nodes, err)
		}
		tasks = append(tasks, count)
	}
	return tasks, nil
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
