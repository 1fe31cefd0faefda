package job

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"time"

	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/settings"
)

// LookupEnv is os.LookupEnv for env.Detect. A batch job that was submitted from inside a step has that step's
// variables, which may fit it in every way. Only the name of the process that started its script then tells.
func LookupEnv(name string) (string, bool) {
	const batchStep = "-5"
	value, isSet := os.LookupEnv(name)
	if name == "SLURM_STEP_ID" && isSet && isBatchScript(os.Getenv("SLURM_TASK_PID")) {
		return batchStep, true
	}
	return value, isSet
}

var parentField = regexp.MustCompile(`(?m)^PPid:\s*(\d+)`)

func isBatchScript(pid string) bool {
	// If the process cannot be seen, as from a container, the variables are believed.
	status, _ := os.ReadFile("/proc/" + pid + "/status")
	parent := parentField.FindSubmatch(status)
	if parent == nil {
		return false
	}
	title, _ := os.ReadFile(fmt.Sprintf("/proc/%s/cmdline", parent[1]))
	return bytes.HasPrefix(title, []byte("slurmstepd: ["+os.Getenv("SLURM_JOB_ID")+".batch"))
}

// Hint says why this rank's siblings may never come, if anything suggests so.
func (j Job) Hint() string {
	if os.Getenv("SLURM_PTY_PORT") == "" || j.Rank != 0 || !strings.HasSuffix(j.ID, "/step/"+os.Getenv("SLURM_STEP_ID")) {
		return ""
	}
	if task, _ := os.ReadFile("/proc/" + os.Getenv("SLURM_TASK_PID") + "/comm"); bytes.HasSuffix(task, []byte("sh\n")) {
		return "this looks like the shell of srun --pty, where only task 0 runs what you type: start the trainer with srun --overlap, or with ringd run -n"
	}
	return ""
}

var nodeAddrField = regexp.MustCompile(`\bNodeAddr=(\S+)`)

// NodeAddr asks Slurm for the address of a node whose name does not resolve. It returns nothing if Slurm does not say.
func NodeAddr(ctx context.Context, node string) string {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	described, _ := exec.CommandContext(ctx, "scontrol", "--oneliner", "show", "node", "--", node).Output() // the failed lookup is what gets reported
	if found := nodeAddrField.FindSubmatch(described); found != nil {
		return string(found[1])
	}
	return ""
}

// InAllocation makes a new job with some tasks on each node of a Slurm job, and returns the view of each node's first task.
func InAllocation(id env.Identity, tasks []int) (firsts []Job) {
	j := fromIdentity(id)
	j.ID, j.Hosts, j.OneNode, j.Size = id.Allocation+"/steps/"+rand.Text(), id.AllocationHosts, len(tasks) == 1, 0
	if !j.OneNode {
		j.Secret, j.Seeds = newSecret(), j.Hosts
	}
	for _, count := range tasks {
		j.Size += count
	}
	for _, j.LocalSize = range tasks {
		firsts = append(firsts, j)
		j.Rank += j.LocalSize
	}
	return firsts
}

// The tasks of a step start from the secret in their home folder, since talking to the launcher can get in the way
// of a program's own MPI. Only if the daemons then find that their secrets differ do they all take rank 0's.

// stepSecret may cross the launcher's channel, so it is good for this step alone.
func stepSecret(home []byte, id string) []byte {
	mac := hmac.New(sha256.New, home)
	mac.Write([]byte(id))
	return mac.Sum(nil)
}

// stepChannel returns nil unless srun offers this very step PMI or PMIx. Their variables may be an outer step's.
func stepChannel(rank int) opener {
	step := os.Getenv("SLURM_JOB_ID") + "." + os.Getenv("SLURM_STEP_ID")
	if speaksPMI := os.Getenv("PMI_JOBID") == step && os.Getenv("PMI_FD") != ""; speaksPMI || os.Getenv("PMIX_NAMESPACE") == "slurm.pmix."+step {
		return channelOf(rank, speaksPMI)
	}
	return nil
}

// ShareSecret returns rank 0's secret, once all ranks of a step that can share one have called it.
func ShareSecret(ctx context.Context, j Job, s settings.Settings) ([]byte, error) {
	own := func() (string, error) { return hex.EncodeToString(j.Secret), nil }
	got, err := launcher.exchange(ctx, stepChannel(j.Rank), env.Identity{Rank: j.Rank, Size: j.Size}, s, own)
	if err != nil {
		return nil, err
	}
	return hex.DecodeString(strings.TrimSpace(got.value))
}
