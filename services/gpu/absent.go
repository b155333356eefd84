//go:build !linux || !cgo

package gpu

import "fmt"

func openDriver([]string) (driver, error) {
	return nil, fmt.Errorf("%w: NVML needs a build for Linux with cgo", ErrUnavailable)
}
