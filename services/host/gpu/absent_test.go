//go:build !linux || !cgo

package gpu

import (
	"errors"
	"testing"
)

func TestABuildWithoutNVMLSaysSo(t *testing.T) {
	if _, err := Open([]string{"GPU-0"}); !errors.Is(err, ErrUnavailable) || !errors.Is(Check(), ErrUnavailable) {
		t.Errorf("the error is %v", err)
	}
}
