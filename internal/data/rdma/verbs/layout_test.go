package verbs

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/ringd/ringd/internal/testbed"
)

// Go lays these structs out alike on both machines, so one list of assertions serves both compilers.
func TestLayoutsMatchTheHeader(t *testing.T) {
	source := "#include <stddef.h>\n#include <infiniband/verbs.h>\n"
	assert := func(format string, args ...any) {
		source += fmt.Sprintf("_Static_assert("+format+", \"\");\n", args...)
	}
	for name, mirror := range map[string]any{"context": context{}, "comp_channel": channel{}, "mr": memoryRegion{}, "qp": queuePairHead{},
		"port_attr": portAttributes{}, "qp_init_attr": initAttributes{}, "qp_attr": attributes{}, "sge": piece{}, "send_wr": sendRequest{},
		"recv_wr": receiveRequest{}, "wc": completion{}} {
		kind := reflect.TypeOf(mirror)
		for field := range kind.Fields() {
			if field.Name != "_" {
				assert("offsetof(struct ibv_%s, %s) == %d && sizeof(((struct ibv_%[1]s *)0)->%[2]s) == %[4]d", name, field.Tag.Get("c"), field.Offset, field.Type.Size())
			}
		}
		switch name {
		case "context", "comp_channel", "mr", "qp":
		case "port_attr":
			assert("sizeof(struct ibv_%s) <= %d", name, kind.Size())
		default:
			assert("sizeof(struct ibv_%s) == %d", name, kind.Size())
		}
	}
	for name, value := range map[string]int{"ACCESS_LOCAL_WRITE": accessLocalWrite, "ACCESS_REMOTE_WRITE": accessRemoteWrite,
		"ACCESS_RELAXED_ORDERING": accessRelaxedOrdering, "QPT_RC": typeReliable, "QPS_INIT": stateInit, "QPS_RTR": stateReceiving,
		"QPS_RTS": stateSending, "WR_RDMA_WRITE": opcodeWrite, "WR_RDMA_WRITE_WITH_IMM": opcodeWriteWithImmediate, "SEND_SIGNALED": sendSignaled, "SEND_INLINE": sendInline,
		"QPF_GRH_REQUIRED": portNeedsGID, "WC_RECV": completionOfReceive, "QP_STATE": hasState, "QP_ACCESS_FLAGS": hasAccess, "QP_PKEY_INDEX": hasPKey, "QP_PORT": hasPort,
		"QP_AV": hasPath, "QP_PATH_MTU": hasMTU, "QP_TIMEOUT": hasTimeout, "QP_RETRY_CNT": hasRetries, "QP_RNR_RETRY": hasRNRRetries,
		"QP_RQ_PSN": hasReceivePacket, "QP_MAX_QP_RD_ATOMIC": hasMaxReads, "QP_MIN_RNR_TIMER": hasRNRTimer, "QP_SQ_PSN": hasSendPacket,
		"QP_MAX_DEST_RD_ATOMIC": hasMaxPeerReads, "QP_DEST_QPN": hasPeerNumber} {
		assert("IBV_%s == %d", name, value)
	}
	if _, err := os.Stat("/usr/include/infiniband/verbs.h"); err != nil {
		testbed.Missing(t, "the headers of libibverbs")
	}
	path := filepath.Join(t.TempDir(), "layout.c")
	if err := os.WriteFile(path, []byte(source), 0o600); err != nil {
		t.Fatal(err)
	}
	for compiler := range strings.FieldsSeq("gcc aarch64-linux-gnu-gcc") {
		t.Run(compiler, func(t *testing.T) {
			testbed.Command{Args: []string{testbed.Tool(t, compiler), "-fsyntax-only", "-idirafter", "/usr/include", path}}.MustRun(t)
		})
	}
}

func TestTheCardTriesForMostOfThePatience(t *testing.T) {
	for _, patience := range []time.Duration{time.Second, 10 * time.Second, 15 * time.Second, 5 * time.Minute} {
		if all := (mostRetries + 1) * 4096 * time.Nanosecond << timeoutFor(patience); all < patience*4/5 || all > patience*2 {
			t.Errorf("%v for %v", all, patience)
		}
	}
}
