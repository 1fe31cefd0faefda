package env

import (
	"slices"
	"strings"
	"testing"
)

var hostLists = map[string]string{
	"r02-[09-10]":            "r02-09 r02-10",
	"n[9-11]":                "n9 n10 n11",
	"alpha,g[001,003],omega": "alpha g001 g003 omega",
	"r[0-1]n[1-2]":           "r0n1 r0n2 r1n1 r1n2",
	"g[01-02]-ib":            "g01-ib g02-ib",
	"n[099-100,7]":           "n099 n100 n7",
	"10.0.0.[1-2]":           "10.0.0.1 10.0.0.2",

	"n[": "", "n]": "", "n[]": "", "n[2-1]": "", "n[1-]": "", "n[[1]]": "", "n[+1]": "", "a,,b": "", "a,": "", "a b": "", "a\x1b": "",
	"n[0-99999999999]": "", "n[0-999][0-999]": "", "n[1-65536],m": "", "n[0-99999999999999999999]": "",
	strings.Repeat("n", 256): "", strings.Repeat("[1]", 9): "",
}

func TestExpandHosts(t *testing.T) {
	for list, want := range hostLists {
		if hosts, err := expandHosts(list); strings.Join(hosts, " ") != want || (err != nil) != (want == "") {
			t.Errorf("%q: got %d hosts %.5q, %v", list, len(hosts), hosts[:min(len(hosts), 5)], err)
		}
	}
}

func FuzzExpandHosts(f *testing.F) {
	for list := range hostLists {
		f.Add(list)
	}
	f.Fuzz(func(t *testing.T, list string) {
		hosts, err := expandHosts(list)
		if err != nil {
			return
		}
		again, err := expandHosts(strings.Join(hosts, ","))
		if err != nil || len(hosts) == 0 || len(hosts) > maxHosts || !slices.Equal(hosts, again) {
			t.Errorf("%d hosts, then %d: %v", len(hosts), len(again), err)
		}
	})
}

func FuzzTasksOnNode(f *testing.F) {
	f.Add("2(x3),1", uint16(3))
	f.Fuzz(func(t *testing.T, counts string, node uint16) {
		if tasks, err := tasksOnNode(counts, int(node)); (err == nil) != (tasks > 0) {
			t.Errorf("%d tasks, %v", tasks, err)
		}
	})
}
