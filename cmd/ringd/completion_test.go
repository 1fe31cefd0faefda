package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

// completions holds typed lines that have one completion each.
var completions = map[string]string{
	"ringd sta":                "status",
	"ringd top --int":          "--interval",
	"ringd run -n 2 --dead":    "--dead-after",
	"ringd run --log-format j": "json",
	"ringd completion f":       "fish",
	"ringd help doc":           "doctor",
}

func completionScript(t *testing.T, shell string) string {
	path := filepath.Join(testbed.Folder(t), "script")
	if err := os.WriteFile(path, []byte(ringd(t, "", "completion", shell).MustRun(t).Stdout), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// The scripts ask the program what to offer.
func pathWithRingd(t *testing.T) string {
	return "PATH=" + filepath.Dir(testbed.Ringd(t)) + ":" + os.Getenv("PATH")
}

func TestBashAndFishComplete(t *testing.T) {
	if _, err := os.Stat("/usr/share/bash-completion/bash_completion"); err != nil {
		testbed.Missing(t, "bash-completion")
	}
	for shell, ask := range map[string][]string{
		"bash": {"-c", `source /usr/share/bash-completion/bash_completion; source "$1"; compopt() { :; }
			COMP_LINE=$2 COMP_POINT=${#2} COMP_WORDS=($2); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); __start_ringd; echo "${COMPREPLY[@]}"`, "bash"},
		"fish": {"--no-config", "-c", `source $argv[1]; complete -C $argv[2] | cut -f1`},
	} {
		t.Run(shell, func(t *testing.T) {
			args := slices.Concat([]string{testbed.Tool(t, shell)}, ask, []string{completionScript(t, shell)})
			for line, want := range completions {
				result := testbed.Command{Args: append(args, line), Env: []string{"HOME=" + testbed.Folder(t), pathWithRingd(t)}}.MustRun(t)
				if result.Stdout != want+"\n" || result.Stderr != "" {
					t.Errorf("%q: want %q: %v", line, want, result)
				}
			}
		})
	}
}

// zsh completes only in a terminal.
func TestZshCompletes(t *testing.T) {
	socket := filepath.Join(testbed.Folder(t), "tmux")
	tmux := func(args ...string) string {
		return testbed.Command{Args: append([]string{testbed.Tool(t, "tmux"), "-f", "/dev/null", "-S", socket}, args...)}.MustRun(t).Stdout
	}
	await := func(want string) {
		for start := time.Now(); !strings.Contains(tmux("capture-pane", "-p"), want); time.Sleep(20 * time.Millisecond) {
			if time.Since(start) > 20*time.Second {
				t.Fatalf("want %q on the screen:\n%s", want, tmux("capture-pane", "-p"))
			}
		}
	}
	tmux("new-session", "-d", "env", pathWithRingd(t), testbed.Tool(t, "zsh"), "-f")
	t.Cleanup(func() { tmux("kill-server") })
	tmux("send-keys", "autoload compinit; compinit -uD; source "+completionScript(t, "zsh")+"; PS1=$((40+2))' '", "Enter")
	await("\n42")
	for line, want := range completions {
		tmux("send-keys", "C-u", line, "Tab")
		await(line[:strings.LastIndexByte(line, ' ')+1] + want)
	}
}

func TestCompletionWantsAKnownShell(t *testing.T) {
	if result := ringd(t, "", "completion", "csh").Run(t); result.Code != 2 || result.Stdout != "" {
		t.Error(result)
	}
}
