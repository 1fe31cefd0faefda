package top

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"golang.org/x/term"

	"github.com/ringd/ringd/cmd/ringd/internal/inspect"
)

const (
	// These switch to the alternate screen with no cursor and no wrapping, and back.
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l"
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"

	interruptKey, endOfInputKey = '\x03', '\x04'
)

// OnTerminal reports whether somebody can watch and press keys.
func OnTerminal() bool {
	return term.IsTerminal(int(os.Stdin.Fd())) && term.IsTerminal(int(os.Stdout.Fd())) && os.Getenv("TERM") != "dumb"
}

// Watch follows the jobs that a name matches, until the user quits or a signal arrives. The view must have had a snapshot.
func (v *View) Watch(ctx context.Context, name string, interval time.Duration) (err error) {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	defer stop()
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	defer signal.Stop(resized)

	before, err := term.MakeRaw(int(os.Stdin.Fd()))
	if err != nil {
		return err
	}
	defer func() {
		_, writeErr := os.Stdout.WriteString(leaveScreen)
		err = errors.Join(err, writeErr, term.Restore(int(os.Stdin.Fd()), before))
	}()
	_, err = os.Stdout.WriteString(enterScreen)

	keys, surveys := make(chan string), make(chan error, 1)
	go readKeys(keys)
	// Surveys run apart from the screen, so that a silent node does not hold up the keys. Only one runs at a time.
	var snapshot inspect.Snapshot
	timer := time.AfterFunc(interval, func() {
		var err error
		snapshot, err = inspect.Collect(ctx, name)
		surveys <- err
	})
	defer timer.Stop()
	for err == nil && ctx.Err() == nil {
		width, height := size()
		if err := v.paint(width, height); err != nil {
			return err
		}
		select {
		case <-resized:
		case <-ctx.Done():
		case err = <-surveys:
			v.Add(snapshot)
			timer.Reset(interval)
		case pressed, open := <-keys:
			if !open || v.press(pressed, height) {
				return nil
			}
		}
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func readKeys(keys chan<- string) {
	defer close(keys)
	for buffer := make([]byte, 256); ; {
		n, err := os.Stdin.Read(buffer)
		if err != nil {
			return
		}
		keys <- string(buffer[:n])
	}
}

// press reports whether the user wants to quit.
func (v *View) press(keys string, height int) (quit bool) {
	// The arrows, in both cursor modes, then Page Up and Page Down.
	for _, key := range strings.NewReplacer("\x1b[A", "k", "\x1b[B", "j", "\x1bOA", "k", "\x1bOB", "j", "\x1b[5~", "b", "\x1b[6~", " ").Replace(keys) {
		switch key {
		case 'q', interruptKey, endOfInputKey:
			return true
		case 'j':
			v.scrolled++
		case 'k':
			v.scrolled--
		case ' ':
			v.scrolled += height / 2
		case 'b':
			v.scrolled -= height / 2
		case '\t':
			v.shown, v.scrolled = (v.shown+1)%len(v.pages), 0
		}
	}
	return false
}

func size() (width, height int) {
	width, height, err := term.GetSize(int(os.Stdout.Fd()))
	if err != nil || width < 1 || height < 1 {
		return 80, 24
	}
	return width, height
}

func (v *View) paint(width, height int) error {
	const home, clearLine = "\x1b[H", "\x1b[2K"
	var lines []string
	for _, l := range v.screen(width, height) {
		lines = append(lines, clearLine+l.render(true))
	}
	_, err := os.Stdout.WriteString(home + strings.Join(lines, "\r\n"))
	return err
}
