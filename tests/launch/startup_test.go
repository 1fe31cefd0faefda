package launch_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/testbed"
	"github.com/ringd/ringd/internal/wire"
)

const impatient = "export MASTER_ADDR=node01 MASTER_PORT=29503 RINGD_START_TIMEOUT=2s; "

func TestNodeThatNeverJoins(t *testing.T) {
	for absent, node := range map[int]string{0: "node01", 2: "node03"} {
		result := on(t, "head", fmt.Sprintf(`srun -N3 -n3 sh -c '[ $SLURM_PROCID = %d ] || RINGD_START_TIMEOUT=2s exec rank sum'`, absent)).Run(t)
		wantFailure(t, result, "--start-timeout", node)
		if strings.Count(result.Stderr, "did not form") != 2 {
			t.Errorf("want both other ranks to say why they failed: %v", result)
		}
	}
}

func TestRanksThatDisagree(t *testing.T) {
	// The last rank differs from the others by a variable.
	for name, c := range map[string]struct{ hosts, variable, want string }{
		"secret":                     {"node01 node02", "RINGD_SECRET=another-secret-of-some-length", "wrong secret"},
		"duplicate rank":             {"node01 node02 node03", "RANK=1", "duplicate rank"},
		"duplicate rank on one node": {"node01 node02 node02", "RANK=1", "duplicate rank"},
		"duplicate rank 0":           {"node01 node02", "RANK=0", "duplicate rank"},
		"size":                       {"node01 node02", "WORLD_SIZE=3", "size"},
		"size on one node":           {"node01 node01", "WORLD_SIZE=3", "size"},
	} {
		t.Run(name, func(t *testing.T) {
			job := impatient + "export RINGD_JOB='" + name + "'; "
			if name != "secret" { // the others need not wait for the timeout
				job += "RINGD_START_TIMEOUT=10s; "
			}
			ranks, odd := byHand(t, c.hosts, job+"rank sum"), byHand(t, c.hosts, job+c.variable+" rank sum")
			ranks[len(ranks)-1] = odd[len(ranks)-1]
			for _, result := range together(t, ranks...) {
				wantFailure(t, result, c.want)
			}
		})
	}
}

// nextRelease builds a ringd that speaks the next version of the protocol.
func nextRelease(t *testing.T) string {
	t.Helper()
	original, folder := filepath.Join(testbed.Root(t), "internal", "wire", "codec.go"), testbed.Folder(t)
	source, err := os.ReadFile(original)
	if err != nil {
		t.Fatal(err)
	}
	changed := strings.Replace(string(source), fmt.Sprint("Version = ", wire.Version), fmt.Sprint("Version = ", wire.Version+1), 1)
	overlay, err := json.Marshal(map[string]any{"Replace": map[string]string{original: folder + "/codec.go"}})
	if err != nil {
		t.Fatal(err)
	}
	for name, content := range map[string][]byte{"codec.go": []byte(changed), "overlay.json": overlay} {
		if err := os.WriteFile(filepath.Join(folder, name), content, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	testbed.Command{Args: []string{"go", "build", "-C", testbed.Root(t), "-buildvcs=false", "-overlay", folder + "/overlay.json", "-o", folder, "./cmd/ringd"},
		Env: []string{"CGO_ENABLED=0"}, Timeout: buildTimeout}.MustRun(t)
	return folder + "/ringd"
}

func TestAnotherProtocolVersion(t *testing.T) {
	next := nextRelease(t)
	t.Run("of the daemon", func(t *testing.T) {
		wantFailure(t, shell(t, `RINGD_BINARY=$1 rank sum`, next).Run(t), fmt.Sprint("protocol version ", wire.Version+1))
	})
	t.Run("of another node", func(t *testing.T) {
		const hosts = "node01 node02"
		for _, result := range together(t, byHand(t, hosts, impatient+"ringd bench")[0], byHand(t, hosts, impatient+next+" bench")[1]) {
			wantFailure(t, result, "protocol version")
		}
	})
}
