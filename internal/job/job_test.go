package job

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/ringd/ringd/env"
	"github.com/ringd/ringd/internal/settings"
	"github.com/ringd/ringd/internal/wire"
)

const (
	step = "SLURM_CLUSTER_NAME=c SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[1-3] SLURM_STEP_ID=0 SLURM_PROCID=1 " +
		"SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n[2-3] "
	plain   = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=1 "
	openMPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=a "
)

// given reads an identity and settings from variables, of which later ones replace earlier ones.
func given(t *testing.T, variables string) (env.Identity, settings.Settings) {
	t.Helper()
	lookup := func(name string) (string, bool) {
		for _, entry := range slices.Backward(strings.Fields("RINGD_SECRET=key " + variables)) {
			if value, ok := strings.CutPrefix(entry, name+"="); ok {
				return value, true
			}
		}
		return "", false
	}
	id, err := env.Detect(lookup)
	if err != nil {
		t.Fatal(err)
	}
	s, err := settings.Load(lookup)
	if err != nil {
		t.Fatal(err)
	}
	return id, s
}

func resolve(t *testing.T, variables string) Job {
	t.Helper()
	id, s := given(t, variables)
	j, err := Resolve(t.Context(), id, s)
	if err != nil {
		t.Fatalf("%s: %v", variables, err)
	}
	return j
}

func TestEachLaunchHasItsOwnIDAndSeeds(t *testing.T) {
	launchOf := make(map[string]string)
	for variables, seeds := range map[string]string{
		"":                               "",
		step:                             "n2 n3",
		step + "SLURM_STEP_ID=1":         "n2 n3",
		step + "SLURM_JOB_ID=8":          "n2 n3",
		step + "SLURM_RESTART_COUNT=1":   "n2 n3",
		step + "SLURM_CLUSTER_NAME=d":    "n2 n3",
		step + "RINGD_JOB=mine":          "n2 n3",
		plain:                            "n1",
		plain + "MASTER_PORT=2":          "n1",
		plain + "SLURM_JOB_ID=7":         "n1",
		plain + "TORCHELASTIC_RUN_ID=x":  "n1",
		plain + "MASTER_ADDR=[fd00::1]":  "fd00::1",
		plain + "MASTER_ADDR=localhost":  "",
		plain + "RINGD_JOIN=[fd00::1]:9": "[fd00::1]:9",
		plain + "MASTER_ADDR=127.0.0.1 RINGD_NODE_NAME=a":                   "127.0.0.1",
		plain + "MASTER_ADDR=127.0.0.1 " + openMPI:                          "",
		plain + "MASTER_ADDR=127.0.0.1 " + openMPI + "PMIX_NAMESPACE=b":     "",
		step + "SLURM_STEP_ID=2 SLURM_STEP_NODELIST=n2":                     "",
		step + "PALS_RANKID=3 PMI_SIZE=4 MASTER_ADDR=n3 MASTER_PORT=29500 ": "n3",
	} {
		j := resolve(t, variables)
		if other, taken := launchOf[j.ID]; taken {
			t.Errorf("%q and %q share the ID %q", variables, other, j.ID)
		}
		launchOf[j.ID] = variables
		if strings.Join(j.Seeds, " ") != seeds || j.OneNode != (seeds == "") || j.OneNode != (j.Secret == nil) {
			t.Errorf("%s: got %+v", variables, j)
		}
		checkSurvivesHandOver(t, j, variables)
	}
}

func checkSurvivesHandOver(t *testing.T, j Job, variables string) {
	t.Helper()
	for _, entry := range j.Environ() {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
	if child := resolve(t, variables+" "+strings.Join(j.Environ(), " ")); !reflect.DeepEqual(child, j) {
		t.Errorf("the child got %+v, not %+v", child, j)
	}
	var decoded Job
	if encoded, err := wire.Marshal(j); err != nil || wire.Unmarshal(encoded, &decoded) != nil || !reflect.DeepEqual(decoded, j) {
		t.Errorf("decoded %+v, not %+v: %v", decoded, j, err)
	}
}

func TestOnLoopback(t *testing.T) {
	var layout string
	jobs := OnLoopback([]int{2, 1})
	for _, j := range jobs {
		layout += fmt.Sprintf("%d/%d:%d/%d ", j.Rank, j.Size, j.LocalRank, j.LocalSize)
		checkSurvivesHandOver(t, j, step)
	}
	if layout != "0/3:0/2 1/3:1/2 2/3:0/1 " || jobs[0].ID == OnLoopback([]int{1})[0].ID {
		t.Errorf("layout %s, or the same ID twice", layout)
	}
}

func TestEnvironFitsAHugeJob(t *testing.T) {
	j := resolve(t, step+"SLURM_STEP_NODELIST=node[00001-30000]")
	for _, entry := range j.Environ() {
		if len(entry) >= 128<<10 {
			t.Errorf("%.30s has %d bytes", entry, len(entry))
		}
	}
}

func TestStandingDaemonsMeetTheirTrainers(t *testing.T) {
	for _, c := range []struct{ daemon, trainer string }{
		{step, step + "SLURM_STEP_ID=1"},
		{"RINGD_JOB=a", plain + "RINGD_JOB=a"},
		{"RINGD_JOB=a RINGD_JOIN=n1:9", "RANK=0 WORLD_SIZE=2 RINGD_JOB=a RINGD_JOIN=n1:9"},
		{"RINGD_JOIN=n1:9", openMPI + "RINGD_JOIN=n1:9"},
		{step + "RINGD_JOB=a", step + "RINGD_JOB=a"},
	} {
		daemon, err := Standing(given(t, c.daemon))
		trainer := resolve(t, c.trainer)
		if err != nil || daemon.ID == "" || daemon.ID != trainer.ID && daemon.ID != trainer.Allocation || daemon.OneNode != (c.daemon == "RINGD_JOB=a") {
			t.Errorf("%s: %+v, %v; trainer %+v", c.daemon, daemon, err, trainer)
		}
	}
	if _, err := Standing(given(t, "")); err == nil || !strings.Contains(err.Error(), "--job") {
		t.Errorf("with no name: %v", err)
	}
}

func TestRanksWithNoRouteAreToldWhatToSet(t *testing.T) {
	id, s := given(t, "RANK=0 WORLD_SIZE=2")
	if _, err := Resolve(t.Context(), id, s); err == nil || !strings.Contains(err.Error(), "MASTER_ADDR") {
		t.Error(err)
	}
}

func TestSocketName(t *testing.T) {
	name := SocketName(strings.Repeat("long", 100), "")
	if len(name) > 107 || !strings.HasPrefix(name, fmt.Sprintf("@ringd/%d/", os.Getuid())) || SocketName("ab", "c") == SocketName("a", "bc") {
		t.Error(name)
	}
}

func TestUniqueID(t *testing.T) {
	s := settings.Default()
	var jobs []Job
	for range 2 {
		id, err := NewUniqueID(s)
		if err != nil {
			t.Fatal(err)
		}
		for rank := range 2 {
			j, err := FromUniqueID(id, rank, 2, s)
			if err != nil || len(j.Seeds) == 0 || strings.Contains(id, strings.TrimPrefix(j.ID, "unique/")) {
				t.Fatalf("%+v, %v", j, err)
			}
			jobs = append(jobs, j)
		}
		if _, err := FromUniqueID(id, 2, 2, s); err == nil {
			t.Error("accepted rank 2 of 2")
		}
		if _, err := FromUniqueID(id[:40], 0, 2, s); err == nil || strings.Contains(err.Error(), id[10:40]) {
			t.Errorf("a cut id: %v", err)
		}
	}
	if jobs[0].ID != jobs[1].ID || jobs[0].ID == jobs[2].ID || bytes.Equal(jobs[0].Secret, jobs[2].Secret) {
		t.Errorf("%+v", jobs)
	}
}

func TestAStatedJobAlsoNeedsTheUsersSecret(t *testing.T) {
	s := settings.Default()
	id, err := NewUniqueID(s)
	if err != nil {
		t.Fatal(err)
	}
	keys := map[string]bool{}
	for _, s.Secret = range []string{"", "one", "another"} {
		j, err := Stated(id, 0, 2, s)
		if err != nil {
			t.Fatal(err)
		}
		keys[string(j.Secret)] = true
	}
	if len(keys) != 3 {
		t.Errorf("three secrets gave %d keys", len(keys))
	}
}

func FuzzParseUniqueID(f *testing.F) {
	f.Add("ringd1," + strings.Repeat("ab", secretBytes) + ",fd00::1,node01")
	f.Fuzz(func(t *testing.T, id string) {
		secret, seeds := parseUniqueID(id)
		if secret != nil && (len(secret) != secretBytes || len(seeds) == 0 || strings.ContainsAny(id, " \n\x00\x1b")) {
			t.Errorf("accepted %q", id)
		}
	})
}

func TestRacersAgreeOnTheHomeSecret(t *testing.T) {
	home := t.TempDir()
	t.Setenv("HOME", home)
	secrets := make([][]byte, 16)
	var racers sync.WaitGroup
	for i := range secrets {
		racers.Go(func() {
			var err error
			secrets[i], err = readSecret(settings.Default())
			if err != nil {
				t.Error(err)
			}
		})
	}
	racers.Wait()
	files, err := os.ReadDir(filepath.Join(home, ".ringd"))
	if len(secrets[0]) != 2*secretBytes || len(slices.CompactFunc(secrets, bytes.Equal)) != 1 || len(files) != 1 {
		t.Errorf("secrets %q, files %v, %v", secrets, files, err)
	}
}

func TestSecretFiles(t *testing.T) {
	folder := t.TempDir()
	file := func(name, content string, mode os.FileMode) string {
		path := filepath.Join(folder, name)
		if os.WriteFile(path, []byte(content), mode) != nil || os.Chmod(path, mode) != nil {
			t.Fatal("cannot write", path)
		}
		return path
	}
	good, fifo := file("good", "file\n", 0o600), filepath.Join(folder, "fifo")
	if err := syscall.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	for s, want := range map[settings.Settings]string{{SecretFile: good}: "file", {SecretFile: good, Secret: "variable"}: "variable"} {
		if secret, err := readSecret(s); string(secret) != want {
			t.Errorf("got %q, %v; want %s", secret, err, want)
		}
	}
	for path, want := range map[string]string{
		file("open", "x", 0o640): "chmod 600", file("empty", "\n", 0o600): "must hold", fifo: "no regular file",
		file("huge", strings.Repeat("x", 5000), 0o600): "must hold", filepath.Join(folder, "absent"): "no such file",
	} {
		if _, err := readSecret(settings.Settings{SecretFile: path}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", path, err)
		}
	}
}
