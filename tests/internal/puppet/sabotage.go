package puppet

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/internal/attach"
	"github.com/ringd/ringd/internal/wire"
)

func descriptors(pid int) (fds []int) {
	entries, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid)) // a process that is gone has none
	for _, entry := range entries {
		if fd, err := strconv.Atoi(entry.Name()); err == nil {
			fds = append(fds, fd)
		}
	}
	return fds
}

// daemonSocket looks at the other end of this process's own connection to its daemon.
func daemonSocket() string {
	for _, fd := range descriptors(os.Getpid()) {
		address, _ := unix.Getpeername(fd) // most are no sockets
		if named, ok := address.(*unix.SockaddrUnix); ok && strings.HasPrefix(named.Name, "@ringd/") {
			return named.Name
		}
	}
	return ""
}

// onDaemonSockets shows the TCP sockets of this rank's daemon, and counts in Steps those that were changed. It needs the
// right to trace the daemon.
func (p *Puppet) onDaemonSockets(report *Report, change func(fd int, info *unix.TCPInfo) bool) error {
	conn, _, err := attach.Ask(context.Background(), daemonSocket(), wire.Request{Hold: true})
	if err != nil {
		return err
	}
	conn.Close()
	daemon, err := unix.PidfdOpen(conn.Pid, 0)
	if err != nil {
		return err
	}
	for _, theirs := range descriptors(conn.Pid) {
		fd, err := unix.PidfdGetfd(daemon, theirs, 0)
		if err != nil {
			continue
		}
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil && change(fd, info) {
			report.Steps++
		}
		if err := unix.Close(fd); err != nil {
			return err
		}
	}
	return unix.Close(daemon)
}

// ResetLinks resets the daemon's connections, or with a Count only those that carry tensors.
func (p *Puppet) ResetLinks(order Order, report *Report) error {
	return p.onDaemonSockets(report, func(fd int, info *unix.TCPInfo) bool {
		if info.State != unix.BPF_TCP_ESTABLISHED || (order.Count > 0 && !carriesTensors(info)) {
			return false
		}
		// Connecting to no address drops the connection with a reset.
		nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
		_, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
		return errno == 0
	})
}

// carriesTensors tells such a connection from a control link, which has small segments.
func carriesTensors(info *unix.TCPInfo) bool {
	return info.State == unix.BPF_TCP_ESTABLISHED && info.Snd_mss > 1000
}

// DropPackets has the daemon's sockets lose in silence what comes in with more than the order's Count of bytes. With
// zero, its present links lose everything. Otherwise its listener, and so each connection that it accepts, does too.
func (p *Puppet) DropPackets(order Order, report *Report) error {
	filter := []unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_LEN}, {Code: unix.BPF_JMP | unix.BPF_JGT | unix.BPF_K, Jf: 1, K: uint32(order.Count)},
		{Code: unix.BPF_RET | unix.BPF_K}, {Code: unix.BPF_RET | unix.BPF_K, K: math.MaxUint32}}
	return p.onDaemonSockets(report, func(fd int, info *unix.TCPInfo) bool {
		return (carriesTensors(info) || (order.Count > 0 && info.State == unix.BPF_TCP_LISTEN)) &&
			unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}) == nil
	})
}

// PassPackets undoes DropPackets.
func (p *Puppet) PassPackets(_ Order, report *Report) error {
	return p.onDaemonSockets(report, func(fd int, _ *unix.TCPInfo) bool {
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0) == nil
	})
}

// Windows returns where a process has mapped the windows of its groups. A NUMA policy splits a mapping into several lines.
func Windows(pid int) (spans [][2]int64, err error) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	for line := range strings.Lines(string(maps)) {
		if strings.Contains(line, "ringd-window") {
			var start, end, offset int64
			_, scanErr := fmt.Sscanf(line, "%x-%x %s %x", &start, &end, new(string), &offset)
			err = errors.Join(err, scanErr)
			if offset > 0 && len(spans) > 0 && spans[len(spans)-1][1] == start {
				spans[len(spans)-1][1] = end
			} else {
				spans = append(spans, [2]int64{start, end})
			}
		}
	}
	return spans, err
}

// Scribble writes random bytes on this rank's windows, at the order's Count of places, or all over if that is zero.
func (p *Puppet) Scribble(order Order, report *Report) error {
	spans, err := Windows(os.Getpid())
	if err != nil {
		return err
	}
	memory, err := os.OpenFile("/proc/self/mem", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	source := rand.NewChaCha8([32]byte{byte(order.Seed), byte(order.Seed >> 8)})
	random := rand.New(source)
	write := func(at, length int64) {
		noise := make([]byte, length)
		_, _ = source.Read(noise) // never fails
		_, writeErr := memory.WriteAt(noise, at)
		err, report.Steps = errors.Join(err, writeErr), report.Steps+1
	}
	for _, span := range spans {
		if order.Count == 0 {
			write(span[0], span[1]-span[0])
		}
		for range order.Count {
			// Counters and cells stand at the start of pages.
			const page, reach = 64 << 10, 8 << 10
			write(span[0]+random.Int64N((span[1]-span[0])/page)*page+random.Int64N(reach), 1+random.Int64N(256))
		}
	}
	return errors.Join(err, memory.Close())
}
