// Package agent runs in a guest, and does the jobs that a test on the host leaves in their shared folder.
package agent

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"sync"
	"time"

	"github.com/ringd/ringd/tests/internal/puppet"
)

// PollEvery is how often each side looks for the other's files.
const PollEvery = 40 * time.Millisecond

// Job runs a Script, which may start the Puppet of that name, or else gives that puppet an order. An empty one ends the agent.
type Job struct {
	Script, Puppet, Method string
	Order                  puppet.Order
}

// Result has a script's output, or an order's report.
type Result struct {
	Output, Error string
	Report        puppet.Report
}

// Path names a guest's job with a number. Its result has ".result" after that.
func Path(folder, node string, number int) string {
	return fmt.Sprintf("%s/%s.%d", folder, node, number)
}

// Write lets no reader see half a file.
func Write(path string, value any) error {
	encoded, err := json.Marshal(value)
	return errors.Join(err, os.WriteFile(path+".new", encoded, 0o644), os.Rename(path+".new", path))
}

// Read reports whether the file is there.
func Read(path string, value any) (bool, error) {
	encoded, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return true, errors.Join(err, json.Unmarshal(encoded, value))
}

// Serve starts each job in turn, and waits for none.
func Serve(folder, node string) error {
	puppets := map[string]func() (*rpc.Client, error){}
	for number := 0; ; {
		var job Job
		path := Path(folder, node, number)
		if found, err := Read(path, &job); err != nil || (found && job.Script+job.Method == "") {
			return err
		} else if !found {
			time.Sleep(PollEvery)
			continue
		}
		if job.Script != "" && job.Puppet != "" {
			listener, err := net.Listen("unix", "@"+job.Puppet)
			if err != nil {
				return err
			}
			puppets[job.Puppet] = sync.OnceValues(func() (*rpc.Client, error) { return accept(listener) })
		}
		number++
		connect := puppets[job.Puppet]
		go func() {
			var result Result
			if err := job.do(connect, &result); err != nil {
				result.Error = err.Error()
			}
			if err := Write(path+".result", result); err != nil {
				log.Print(err)
			}
		}()
	}
}

func accept(listener net.Listener) (*rpc.Client, error) {
	conn, err := listener.Accept()
	if err != nil {
		return nil, err
	}
	err = binary.Read(conn, binary.LittleEndian, new(int32)) // the puppet's rank
	return rpc.NewClient(conn), err
}

func (j Job) do(connect func() (*rpc.Client, error), result *Result) error {
	if j.Script != "" {
		cmd := exec.Command("bash", "-ec", j.Script)
		cmd.Env, cmd.WaitDelay = append(os.Environ(), puppet.SocketVariable+"=@"+j.Puppet), time.Second
		output, err := cmd.CombinedOutput()
		result.Output = string(output)
		return err
	}
	client, err := connect()
	if err != nil {
		return err
	}
	if j.Method == "HangUp" {
		return client.Close()
	}
	return client.Call("Puppet."+j.Method, j.Order, &result.Report)
}
