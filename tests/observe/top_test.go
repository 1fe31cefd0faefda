package observe

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
)

func TestTopNamesASlowedRank(t *testing.T) {
	for _, nodes := range []string{"1", "3"} {
		t.Run(nodes, func(t *testing.T) {
			m := newMachine(t)
			m.train(6, "--nodes "+nodes+" -- trainer -bytes 400000 -slow 3")
			// A rank that a busy machine holds up is rightly named too, in that frame.
			frame := eventually(t, func() string { return m.command("ringd top").MustRun(t).Stdout }, "straggler: rank 3 (")
			if strings.Contains(frame, "slow link") || strings.Contains(frame, "\x1b") {
				t.Error(frame)
			}
		})
	}
}

func TestTopNamesAShapedLink(t *testing.T) {
	cluster := testbed.Up(t)
	for _, c := range []struct{ name, flags, host, device string }{
		{"at the sender", "", "node02", "eth0"},
		{"in the switch", "", "head", "node03"},
		{"encrypted", "--encrypt", "node02", "eth0"},
	} {
		t.Run(c.name, func(t *testing.T) {
			submit(t, cluster, 3, "ringd run "+c.flags+" -- trainer -bytes 2000000")
			shape(t, cluster, c.host, c.device)
			frame := cluster.On("node01", words(t, "ringd top --interval 1500ms")...).MustRun(t).Stdout
			if lacks(frame, "slow link: node02 -> node03") || strings.Count(frame, "slow link") != 1 {
				t.Error(frame)
			}
		})
	}
}

func TestTopInATerminal(t *testing.T) {
	m := newMachine(t)
	m.train(12, "--nodes 12 -- trainer -slow 5")
	socket := filepath.Join(testbed.Folder(t), "tmux")
	tmux := func(args ...string) testbed.Command {
		return testbed.Command{Args: slices.Concat([]string{testbed.Tool(t, "tmux"), "-f", "/dev/null", "-S", socket}, args)}
	}
	top := strings.Join(m.command("ringd top --interval 200ms").Args, " ")
	// The second run ends by a signal, from a child of the shell that it replaces.
	script := fmt.Sprintf(`echo earlier; before=$(stty -g); %[1]s; first=$?; sh -c '(sleep 1; kill $$) & exec %[1]s'
		[ "$before" = "$(stty -g)" ] && echo "restored $first $?"; sleep 60`, top)
	tmux("new-session", "-d", "-x", "40", "-y", "12", "sh", "-c", script).MustRun(t)
	t.Cleanup(func() { tmux("kill-server").MustRun(t) })
	screen := output(t, tmux("capture-pane", "-p"))

	if narrow := eventually(t, screen, "straggler: rank 5", "local0", "j/k"); strings.Contains(narrow, "RTT") || strings.Contains(narrow, "local11 ") {
		t.Error(narrow)
	}
	tmux("send-keys", "Down", "Down", "j", "j", "j", "j", "j", "j", "j", "j").MustRun(t)
	eventually(t, screen, "straggler: rank 5", "local11 ")
	tmux("resize-window", "-x", "160", "-y", "50").MustRun(t)
	eventually(t, screen, "RTT", "local0 ", "local11 ", "OTHER LINKS")
	tmux("send-keys", "q").MustRun(t)
	if after := eventually(t, screen, "earlier", "restored 0"); strings.Contains(after, "RING") {
		t.Error(after)
	}
}
