// Command rank connects, and then does the steps that its arguments name, each as NAME[=ARGUMENT][@RANK].
// After each it prints "NAME RANK/SIZE HOST".
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringd/ringd/client"
)

type rank struct {
	*client.Comm
	signals chan os.Signal
}

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(steps []string) error {
	host, err := os.Hostname()
	if err != nil {
		return err
	}
	comm, err := client.Connect(context.Background())
	if err != nil {
		return err
	}
	r := rank{comm, make(chan os.Signal, 8)}
	for _, step := range steps {
		step, only, _ := strings.Cut(step, "@")
		if only != "" && only != strconv.Itoa(r.Rank()) {
			continue
		}
		name, argument, _ := strings.Cut(step, "=")
		if err := r.do(name, argument); err != nil {
			return fmt.Errorf("%s failed on %d/%d: %w", name, r.Rank(), r.Size(), err)
		}
		fmt.Printf("%s %d/%d %s\n", name, r.Rank(), r.Size(), host)
	}
	return comm.Close()
}

func (r rank) do(name, argument string) error {
	number, _ := strconv.Atoi(argument)
	switch name {
	case "sum":
		if argument != "" {
			return r.sum(number)
		}
		return errors.Join(r.sum(3), r.sum(1<<20+1))
	case "loop":
		for {
			if err := r.sum(1 << 18); err != nil {
				return err
			}
		}
	case "until":
		return r.sumUntil(argument)
	case "subgroups":
		return r.sumInSubgroups(number)
	case "train":
		step := func() error { return client.AllReduce(context.Background(), r.Comm, []float32{1}, client.Sum) }
		return errors.Join(step(), step())
	case "outlive":
		return r.outliveSubgroup()
	case "admit":
		return r.admitOne()
	case "sit":
		log.Print(r.sum(number))
		time.Sleep(time.Hour)
	case "sleep":
		duration, err := time.ParseDuration(argument)
		time.Sleep(duration)
		return err
	case "trap":
		signal.Notify(r.signals, syscall.SIGUSR1, syscall.SIGTERM)
	case "await":
		for <-r.signals != unix.SignalNum(argument) {
		}
	case "fork":
		return fork(time.Duration(number) * time.Second)
	case "standing":
		if !usesStandingDaemon() {
			return errors.New("the daemon is this step's own")
		}
	case "agree":
		return r.agree(usesStandingDaemon())
	case "die":
		return syscall.Kill(os.Getpid(), syscall.SIGKILL)
	case "exit":
		os.Exit(number)
	default:
		return errors.New("unknown step")
	}
	return nil
}

// sum checks an all-reduce. Jobs that run together differ in SALT, so that a rank of another job would show.
func (r rank) sum(count int) error {
	salt, _ := strconv.Atoi(os.Getenv("SALT"))
	data := make([]int32, count)
	for i := range data {
		data[i] = int32(i%1009 + r.Rank() + 1000*salt)
	}
	if err := client.AllReduce(context.Background(), r.Comm, data, client.Sum); err != nil {
		return err
	}
	for i, got := range data {
		if want := int32(r.Size()*(i%1009+1000*salt) + r.Size()*(r.Size()-1)/2); got != want {
			return fmt.Errorf("element %d of %d is %d, not %d", i, count, got, want)
		}
	}
	return nil
}

// sumInSubgroups has a call pending in each at once, and rank 1 comes late. It also checks that they share a few threads.
func (r rank) sumInSubgroups(count int) error {
	const mostThreads = 64
	ctx, groups := context.Background(), make([]*client.Comm, count)
	for i := range groups {
		var err error
		groups[i], err = r.Subgroup(ctx, r.Members())
		if err != nil {
			return err
		}
	}
	if r.Rank() == 1 {
		time.Sleep(500 * time.Millisecond)
	}
	sums, requests := make([]int32, count), make([]client.Request, count)
	for i, group := range groups {
		requests[i] = client.StartAllReduce(ctx, group, sums[i:i+1], []int32{int32(i)}, client.Sum)
	}
	for i, request := range requests {
		if err := request.Wait(); err != nil {
			return err
		}
		if sums[i] != int32(i*r.Size()) {
			return fmt.Errorf("subgroup %d has the sum %d", i, sums[i])
		}
	}
	threads, err := os.ReadDir("/proc/self/task")
	if len(threads) > mostThreads {
		return fmt.Errorf("the rank has %d threads", len(threads))
	}
	return err
}

// sumUntil ends when some rank has seen a file.
func (r rank) sumUntil(path string) error {
	for seen := []int32{0}; seen[0] == 0; time.Sleep(10 * time.Millisecond) {
		if _, err := os.Stat(path); err == nil {
			seen[0] = 1
		}
		if err := errors.Join(r.sum(1000), client.AllReduce(context.Background(), r.Comm, seen, client.Max)); err != nil {
			return err
		}
	}
	return nil
}

// outliveSubgroup has a mismatch in a subgroup, and closes that.
func (r rank) outliveSubgroup() error {
	subgroup, err := r.Subgroup(context.Background(), []int{0, 1})
	if err != nil {
		return err
	}
	if client.AllReduce(context.Background(), subgroup, make([]int32, 1+r.Rank()), client.Sum) == nil {
		return errors.New("the subgroup has had no mismatch")
	}
	_ = subgroup.Close() // it has failed
	return nil
}

// admitOne steps an elastic group until a newcomer has entered it.
func (r rank) admitOne() error {
	for {
		if admitted, err := r.Admit(context.Background()); err != nil || len(admitted) > 0 {
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (r rank) agree(answer bool) error {
	votes := []int32{0}
	if answer {
		votes[0] = 1
	}
	if err := client.AllReduce(context.Background(), r.Comm, votes, client.Sum); err != nil {
		return err
	}
	if votes[0] != 0 && int(votes[0]) != r.Size() {
		return fmt.Errorf("%d of %d ranks use a standing daemon", votes[0], r.Size())
	}
	return nil
}

// usesStandingDaemon looks at who listens behind this process's sockets. A step's own daemon has --spawned.
func usesStandingDaemon() bool {
	for descriptor := range 64 {
		if peer, err := unix.GetsockoptUcred(descriptor, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			if line, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", peer.Pid)); err == nil && strings.HasSuffix(string(line), "\x00daemon\x00") {
				return true
			}
		}
	}
	return false
}

// fork makes a child that holds all descriptors and mappings for a while, as a data loader's worker does.
// The child has no Go runtime, so it makes raw system calls only.
func fork(lifetime time.Duration) error {
	pause := unix.NsecToTimespec(lifetime.Nanoseconds())
	pid, _, errno := syscall.RawSyscall(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0)
	if errno != 0 {
		return errno
	}
	if pid == 0 {
		_, _, _ = syscall.RawSyscall(unix.SYS_CLOSE, 1, 0, 0)
		_, _, _ = syscall.RawSyscall(unix.SYS_CLOSE, 2, 0, 0)
		_, _, _ = syscall.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&pause)), 0, 0)
		_, _, _ = syscall.RawSyscall(unix.SYS_EXIT_GROUP, 0, 0, 0)
	}
	if lifetime > 0 {
		return nil
	}
	_, err := unix.Wait4(int(pid), nil, 0, nil)
	return err
}
