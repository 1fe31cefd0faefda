//go:build !cuda

package gpu

import (
	"errors"
	"strings"
	"testing"
)

func TestBuildWithoutCUDASaysSo(t *testing.T) {
	all, err := Devices()
	if len(all) != 0 || !errors.Is(err, ErrUnavailable) || !strings.Contains(err.Error(), "-tags cuda") {
		t.Errorf("got %v, %v", all, err)
	}
}
