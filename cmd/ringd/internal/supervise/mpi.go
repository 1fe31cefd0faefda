package supervise

import (
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"github.com/ringd/ringd/internal/wire"
)

// MPI_Init waits for all the launcher's tasks, spares included, and works only once in each. Without the launcher's variables
// it would silently make every rank a job of its own. So they lead to the supervisor, which ends a job that uses them.

const mpiRefusal = "has called MPI_Init, as importing mpi4py.MPI does, which cannot work with spares or after a restart: " +
	"take the ranks from RANK and WORLD_SIZE, or do without --spares"

// trapMPI changes a rank's command before it starts. The returned function is for afterwards.
func (s *supervisor) trapMPI(r *rank, command *exec.Cmd) (started func(), err error) {
	started = func() {}
	if s.Spares == 0 && r.restarts == 0 && s.Step == nil {
		return started, nil
	}
	if os.Getenv("PMI_FD") != "" || os.Getenv("PMI_PORT") != "" {
		ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
		if err != nil {
			return nil, err
		}
		own, ranks := os.NewFile(uintptr(ends[0]), "pmi"), os.NewFile(uintptr(ends[1]), "pmi")
		command.ExtraFiles, command.Env = []*os.File{ranks}, append(command.Env, "PMI_FD=3")
		started = func() { _ = ranks.Close() }
		go func() {
			if read, _ := own.Read(make([]byte, 1)); read > 0 { // otherwise the rank has ended
				s.chores <- func() { r.refuse(mpiRefusal) }
			}
			_ = own.Close()
		}()
	}
	for _, entry := range os.Environ() {
		server, _, isURI := strings.Cut(entry, ";")
		if !isURI || !strings.HasPrefix(server, "PMIX_SERVER_URI") {
			continue
		}
		if s.pmixTrap == nil {
			s.pmixTrap, err = net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
			if err != nil {
				return nil, err
			}
			go s.awaitPMIx(s.pmixTrap)
		}
		command.Env = append(command.Env, server+";tcp4://"+s.pmixTrap.Addr().String())
	}
	return started, nil
}

func (s *supervisor) awaitPMIx(listener *net.TCPListener) {
	for {
		caller, err := listener.AcceptTCP()
		if err != nil {
			return
		}
		if isOwnUsers(caller.RemoteAddr().(*net.TCPAddr)) {
			s.chores <- func() {
				for _, t := range s.tasks {
					if t.rank != nil {
						t.rank.refuse(mpiRefusal)
					}
				}
			}
		}
		// MPI would otherwise be quicker than the kill, with advice that misleads.
		time.AfterFunc(wire.TermWithin, func() { _ = caller.Close() })
	}
}

// isOwnUsers keeps other users of the node from ending the job.
func isOwnUsers(caller *net.TCPAddr) bool {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return false
	}
	sockets, _ := proc.NetTCP() //nolint:staticcheck // it is read once, so its slowness does not matter
	for _, socket := range sockets {
		if socket.LocalAddr.Equal(caller.IP) && int(socket.LocalPort) == caller.Port && socket.Inode != 0 {
			return int(socket.UID) == os.Getuid()
		}
	}
	return false
}

// refuse ends a rank, and its job, for a reason that completes a sentence about it.
func (r *rank) refuse(reason string) {
	r.refusal = reason
	r.kill()
}
