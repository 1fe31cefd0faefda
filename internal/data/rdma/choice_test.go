package rdma

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ringd/ringd/internal/settings"
)

func TestASitesNCCLSettingsCountUnlessRingdHasItsOwn(t *testing.T) {
	const plain = "mlx5_0:1 gid 0 key 0 true; mlx5_1:1 gid 0 key 0 true; mlx5_2:1 gid 7 key 0 false; level 0 class 0 off false"
	for variables, want := range map[string]string{
		"": plain,
		"NCCL_IB_SL=16 NCCL_IB_TC=many NCCL_IB_PKEY=-1 NCCL_IB_DISABLE=0":                   plain,
		"NCCL_IB_SL=3 NCCL_IB_TC=0x68":                                                      "level 3 class 104",
		"NCCL_IB_SL=3 NCCL_IB_TC=104 RINGD_RDMA_SERVICE_LEVEL=0 RINGD_RDMA_TRAFFIC_CLASS=8": "level 0 class 8",
		"NCCL_IB_PKEY=1":                          "mlx5_0:1 gid 0 key 1 true; mlx5_1:1 gid 0 key 1 true; mlx5_2:1 gid 7 key 0",
		"NCCL_IB_PKEY=1 RINGD_RDMA_PKEY_INDEX=2":  "mlx5_0:1 has no P_Key with index 2",
		"NCCL_IB_GID_INDEX=8":                     "mlx5_1:1 gid 0 key 0 true; mlx5_2:1 gid 8",
		"NCCL_IB_ADAPTIVE_ROUTING=1":              "mlx5_2:1 gid 7 key 0 true",
		"NCCL_IB_ADAPTIVE_ROUTING=0":              "mlx5_0:1 gid 0 key 0 false",
		"NCCL_IB_HCA=mlx5":                        plain,
		"NCCL_IB_HCA==mlx5,mlx5_1:1":              "[mlx5_1:1 gid 0 key 0 true; level",
		"NCCL_IB_HCA=^=mlx5_0,mlx5_1,mlx5_2:2":    "[mlx5_2:1 gid 7 key 0 false; level",
		"NCCL_IB_HCA=^mlx":                        "mlx5_0:1 is left out by NCCL_IB_HCA",
		"NCCL_IB_HCA=^mlx RINGD_RDMA_DEVICE=^efa": plain,
		"NCCL_IB_DISABLE=1":                       "off true",
		"NCCL_IB_DISABLE=1 RINGD_TRANSPORT=rdma":  plain,
	} {
		environ := map[string]string{}
		for entry := range strings.FieldsSeq(variables) {
			name, value, _ := strings.Cut(entry, "=")
			environ[name] = value
		}
		s, err := settings.Load(func(name string) (string, bool) { return environ[name], true })
		choice := choiceOf(s, func(name string) string { return environ[name] })
		found, got := machine().Inventory(choice), "["
		for _, port := range found.Ports(cpus(), cpus()) {
			got += fmt.Sprintf("%v gid %d key %d %v; ", port, port.GIDIndex, port.PKeyIndex, port.Adaptive)
		}
		got += fmt.Sprintf("level %d class %d off %v] %s", choice.ServiceLevel, choice.TrafficClass, choice.Off, found.Unusable)
		if err != nil || !strings.Contains(got, want) {
			t.Errorf("%s: %s, %v", variables, got, err)
		}
	}
}

func TestAVariableBeatsTheUsersFileAndThatTheSites(t *testing.T) {
	user, site := filepath.Join(t.TempDir(), "user"), filepath.Join(t.TempDir(), "site")
	for path, text := range map[string]string{user: "A=user\n#C=user\nB==user", site: "A=site\nB=site\n\nC=site\n"} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	nccl := ncclSettings(func(name string) string { return map[string]string{"A": "variable"}[name] }, user, site+"-absent", site)
	if got := fmt.Sprint(nccl("A"), " ", nccl("B"), " ", nccl("C"), nccl("D")); got != "variable =user site" {
		t.Error(got)
	}
}
