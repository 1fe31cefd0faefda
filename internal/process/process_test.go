package process

import (
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"
)

// start runs a shell that exits with code 3 once its input is closed.
func start(t *testing.T, prelude string) (*exec.Cmd, io.Closer, *Watcher) {
	t.Helper()
	child := exec.Command("sh", "-c", prelude+"\nread line; exit 3")
	input, err := child.StdinPipe()
	if err == nil {
		err = child.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	watcher := Watch(child.Process.Pid)
	t.Cleanup(func() {
		watcher.Close()
		_, _ = child.Process.Kill(), child.Wait()
	})
	return child, input, watcher
}

func await(t *testing.T, watcher *Watcher, want State) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); watcher.State() != want; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the state stays %d, want %d", watcher.State(), want)
		}
	}
}

func TestAWatcherFollowsAProcessFromSignalToSignal(t *testing.T) {
	child, _, watcher := start(t, "")
	for _, step := range []struct {
		signal syscall.Signal
		want   State
	}{{0, Running}, {syscall.SIGSTOP, Stopped}, {syscall.SIGCONT, Running}, {syscall.SIGKILL, Exited}} {
		if status, known := watcher.ExitStatus(); known {
			t.Fatalf("a live process %s", Fate(status))
		}
		if err := child.Process.Signal(step.signal); err != nil {
			t.Fatal(err)
		}
		await(t, watcher, step.want)
	}
	if status, known := watcher.ExitStatus(); !known || Fate(status) != "was killed by signal 9 (SIGKILL)" {
		t.Errorf("it %s (known: %v)", Fate(status), known)
	}
}

func TestAReapedProcessStaysExitedAndGetsNoOtherFate(t *testing.T) {
	child, input, watcher := start(t, "")
	_ = input.Close()
	await(t, watcher, Exited)
	if status, known := watcher.ExitStatus(); !known || Fate(status) != "exited with code 3" {
		t.Errorf("the zombie %s (known: %v)", Fate(status), known)
	}
	_ = child.Wait()
	// Only newer kernels still know the status.
	if status, known := watcher.ExitStatus(); watcher.State() != Exited || known && status.ExitStatus() != 3 {
		t.Errorf("the state is %d, and it %s (known: %v)", watcher.State(), Fate(status), known)
	}
}

func TestAProcessStaysExitedWhileItIsReaped(t *testing.T) {
	for range 200 {
		child, input, watcher := start(t, "")
		_ = input.Close()
		await(t, watcher, Exited)
		reaped := make(chan error, 1)
		go func() { reaped <- child.Wait() }()
		for len(reaped) == 0 {
			if state := watcher.State(); state != Exited {
				t.Errorf("the state went back to %d", state)
			}
		}
		<-reaped
	}
}

func TestAProgramsNameIsNotTakenForItsState(t *testing.T) {
	_, input, watcher := start(t, `printf 'a) T (b' >/proc/$$/comm`)
	_ = input.Close()
	await(t, watcher, Exited)
	if status, _ := watcher.ExitStatus(); status.ExitStatus() != 3 {
		t.Errorf("it %s", Fate(status))
	}
}

func TestAProcessThatCannotBeSeenCountsAsRunning(t *testing.T) {
	watcher := Watch(0)
	defer watcher.Close()
	if _, known := watcher.ExitStatus(); known || watcher.State() != Running {
		t.Errorf("the state is %d, and the status is known: %v", watcher.State(), known)
	}
}

func TestCloseReleasesTheDescriptors(t *testing.T) {
	open := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		if err != nil {
			t.Fatal(err)
		}
		return len(entries)
	}
	before := open()
	for range 10 {
		Watch(os.Getpid()).Close()
	}
	if after := open(); after > before {
		t.Errorf("%d descriptors became %d", before, after)
	}
}
