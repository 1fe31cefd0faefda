package pmi

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const greeting = "cmd=response_to_init pmi_version=1\nvallen_max=64 cmd=maxes rc=0\ncmd=my_kvsname kvsname=k\n"

// scripted returns a PMI_FD on which the replies are waiting already.
func scripted(t *testing.T, replies string, thenClose bool) func(string) (string, bool) {
	t.Helper()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := errors.Join(unix.Close(pair[0]), unix.Close(pair[1])); err != nil {
			t.Error(err)
		}
	})
	_, err = unix.Write(pair[1], []byte(replies))
	if err == nil && thenClose {
		err = unix.Shutdown(pair[1], unix.SHUT_WR)
	}
	if err != nil {
		t.Fatal(err)
	}
	return func(name string) (string, bool) { return strconv.Itoa(pair[0]), name == "PMI_FD" }
}

func TestRepliesInAnyOrderAndAnEarlierFinalize(t *testing.T) {
	c, err := Open(t.Context(), scripted(t, greeting+"cmd=barrier_out\nvalue=v  msg=fine cmd=get_result\n", true))
	if err != nil {
		t.Fatal(err)
	}
	if value, err := c.Broadcast(t.Context(), "key", ""); value != "v" || err != nil {
		t.Errorf("got %q, %v", value, err)
	}
	if err := c.Finalize(t.Context()); err != nil {
		t.Error(err)
	}
}

func TestBadLaunchers(t *testing.T) {
	for _, c := range []struct {
		replies   string
		thenClose bool
		want      string
	}{
		{"", true, "PMI init: the launcher closed"},
		{"cmd=response_to_init rc=-1 msg=no\n", false, `rc="-1" msg="no"`},
		{strings.Repeat("x", 2*maxLine), false, "more than 4096 bytes"},
		{greeting + "cmd=other\n", false, `PMI put: the launcher answered cmd="other"`},
		{greeting + "cmd=put_result\n", false, "PMI barrier_in: context deadline exceeded"},
		{strings.Replace(greeting, "64", "2", 1), false, "less than 2 bytes"},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		client, err := Open(ctx, scripted(t, c.replies, c.thenClose))
		if err == nil {
			_, err = client.Broadcast(ctx, "key", "value")
		}
		cancel()
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %s", err, c.want)
		}
	}
	if _, err := Open(t.Context(), func(string) (string, bool) { return "99999", true }); err == nil || !strings.Contains(err.Error(), "PMI_FD=99999") {
		t.Errorf("a closed descriptor: %v", err)
	}
}

func FuzzParseReply(f *testing.F) {
	f.Add("cmd=get_result rc=0 value=a=b")
	f.Fuzz(func(t *testing.T, line string) {
		if _, err := parseReply(line, "get_result"); err == nil && !strings.Contains(line, "cmd=get_result") {
			t.Errorf("accepted %q", line)
		}
	})
}
