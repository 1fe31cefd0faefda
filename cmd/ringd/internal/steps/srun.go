package steps

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/process"
)

// outputWithin is how long the rest of a step's output may take once its srun has exited.
const outputWithin = 2 * time.Second

// An srun runs one step on one node.
type srun struct {
	command *exec.Cmd
	// input goes to all tasks of the step.
	input *os.File
}

// news is a task's word, or with none the end of its srun.
type news struct {
	node *node
	word string
	code int
	// complaint is the first line of an srun whose tasks have not begun.
	complaint string
}

// options gives a step all that the allocation has on a node. They override what the site or the script has set for other steps.
func options(host string, tasks, nodes int) []string {
	list := []string{"--nodes=1", "--nodelist=" + host, "--ntasks=" + strconv.Itoa(tasks),
		"--kill-on-bad-exit=0", "--wait=0", "--export=ALL", "--input=all", "--quiet",
		// Slurm may still count the resources of the node's last step as taken.
		"--overlap"}
	if cpus := os.Getenv("SLURM_CPUS_PER_TASK"); cpus != "" {
		list = append(list, "--cpus-per-task="+cpus) // Slurm 22.05 does not pass it on
	}
	// The step would otherwise ask this one node for the whole job's. With --gpus, Slurm 24.11 starts none on the last node.
	gpus := os.Getenv("SLURM_GPUS")
	kind := gpus[:strings.LastIndexByte(gpus, ':')+1]
	if count, err := strconv.Atoi(gpus[len(kind):]); err == nil {
		list = append(list, fmt.Sprintf("--gpus-per-node=%s%d", kind, count/nodes))
	}
	return list
}

func environ(step Step) []string {
	// With --no-kill, srun would wait for ever for a node that has lost its step.
	dropped := []string{"SLURM_NO_KILL", "SLURM_EXCLUSIVE", "SLURM_GPUS", "SLURM_STDERRMODE", "SRUN_ERROR"}
	list := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(dropped, name)
	})
	encoded, _ := json.Marshal(step) // all its fields have a JSON form
	return append(list, "SLURM_OOM_KILL_STEP=0", variable+"="+string(encoded))
}

// startSrun must be called on a thread that lives as long as the process, since the step is ended with it.
func startSrun(n *node, argv []string, tell chan<- news) (*srun, error) {
	tasksInput, input, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer func() { _ = tasksInput.Close() }()
	command := exec.Command("srun", argv...)
	fromSrun, toFilter := io.Pipe()
	command.Env, command.Stdin, command.Stdout, command.Stderr, command.WaitDelay = environ(n.step), tasksInput, os.Stdout, toFilter, outputWithin
	// TERM and Ctrl-C make srun kill its tasks at once, so it gets a process group of its own.
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	if err := command.Start(); err != nil {
		_ = input.Close()
		return nil, err
	}
	go func() {
		_ = command.Wait() // its state has the exit code
		_ = toFilter.Close()
	}()
	go func(step Step) {
		complaint := filter(fromSrun, os.Stderr, step, func(word string, code int) { tell <- news{node: n, word: word, code: code} })
		_ = input.Close()
		tell <- news{node: n, code: process.ShellCode(command.ProcessState.Sys().(syscall.WaitStatus)), complaint: complaint}
	}(n.step)
	return &srun{command, input}, nil
}

// filter passes srun's standard error on, less the tasks' words. While a node is lost, each try would add the same complaint,
// so that is returned instead.
func filter(from io.Reader, to io.Writer, step Step, hear func(word string, code int)) (complaint string) {
	lines, isShown := bufio.NewScanner(from), !step.Rejoins
	lines.Split(scanPieces)
	for lines.Scan() {
		text, said, isWord := bytes.Cut(lines.Bytes(), []byte(step.Token))
		var word string
		var code int
		if _, err := fmt.Sscan(string(said), &word, &code); isWord && err == nil {
			isShown, complaint = true, ""
			hear(word, code)
		}
		switch {
		case isWord && isLabel(text):
		case isShown:
			_, _ = to.Write(text) // there is nowhere else to say it
		case complaint == "":
			complaint = strings.TrimSpace(string(text))
		}
	}
	return complaint
}

// isLabel is true of nothing, and of what srun --label puts before a line.
func isLabel(text []byte) bool { return len(bytes.Trim(text, "0123456789: ")) == 0 }

// scanPieces also ends a piece at a carriage return, so that progress bars move, and cuts endless lines.
func scanPieces(data []byte, atEOF bool) (int, []byte, error) {
	end := bytes.IndexAny(data, "\r\n") + 1
	if end == 0 && (atEOF || len(data) >= bufio.MaxScanTokenSize/2) {
		end = len(data)
	}
	if end == 0 {
		return 0, nil, nil
	}
	return end, data[:end], nil
}

// send gives all tasks a line, unless srun has stopped reading.
func (s *srun) send(line string) {
	_ = s.input.SetWriteDeadline(time.Now().Add(time.Millisecond)) // it is a pipe
	_, _ = io.WriteString(s.input, line+"\n")
}

func (s *srun) signal(signal syscall.Signal) { _ = s.command.Process.Signal(signal) } // it may just have ended
