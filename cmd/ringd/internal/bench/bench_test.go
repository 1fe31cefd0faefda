package bench

import (
	"context"
	"os"
	"strconv"
	"testing"

	"github.com/ringd/ringd/client"
	"github.com/ringd/ringd/internal/data/kernel"
	"github.com/ringd/ringd/internal/testbed"
)

func TestMain(m *testing.M) { os.Exit(testbed.Main(m)) }

// spoiler counts the calls, and spoils an element after each.
type spoiler struct {
	Host
	Buffers
	calls int
}

func (s *spoiler) Prepare(ctx context.Context, call Call) (_ Buffers, err error) {
	s.Buffers, err = s.Host.Prepare(ctx, call)
	return s, err
}

func (s *spoiler) Repeat(times int) error {
	s.calls += times
	if err := s.Buffers.Repeat(times); err != nil {
		return err
	}
	return s.Access(func(_, out []byte) { out[0] ^= 1 })
}

func TestMeasureMakesThePeersCallsAndCountsWrongElements(t *testing.T) {
	t.Setenv("RINGD_BINARY", testbed.Ringd(t))
	id, err := client.NewUniqueID()
	if err != nil {
		t.Fatal(err)
	}
	comm, err := client.Connect(t.Context(), client.WithRank(0, 1, id))
	if err != nil {
		t.Fatal(err)
	}
	for bytes, iterations := range map[int]int{8: 200, 1 << 20: 32, 33 << 20: 1} {
		device := &spoiler{Host: Host{Comm: comm}}
		result, err := Measure(t.Context(), comm, device, Options{Collective: AllReduce, DType: kernel.Float32, Op: kernel.Sum}, bytes)
		if err != nil || result.Wrong != 2 || device.calls != 2+9*iterations {
			t.Errorf("%d bytes: %d calls gave %+v, %v", bytes, device.calls, result, err)
		}
	}
	if err := comm.Close(); err != nil {
		t.Error(err)
	}
}

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int{"0": 0, "8": 8, "8B": 8, "4k": 4096, "25M": 25 << 20, "25MiB": 25 << 20, "5GB": 5 << 30,
		"": -1, "K": -1, "-1": -1, "1.5M": -1, "4KK": -1, "1025G": -1, "99999999999999999999": -1} {
		if got, err := ParseSize(text); (err != nil) != (want < 0) || err == nil && got != want {
			t.Errorf("%q: got %d, %v", text, got, err)
		}
	}
}

func FuzzParseSize(f *testing.F) {
	f.Add("25MiB")
	f.Fuzz(func(t *testing.T, text string) {
		if bytes, err := ParseSize(text); err == nil {
			if again, err := ParseSize(strconv.Itoa(bytes)); err != nil || again != bytes {
				t.Errorf("%q gave %d, and that %d, %v", text, bytes, again, err)
			}
		}
	})
}
