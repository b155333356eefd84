//go:build !linux || !cgo

package gpu

import "fmt"

// BuiltIn reports whether this build can use NVML.
const BuiltIn = false

func openDriver([]string) (driver, error) {
	return nil, fmt.Errorf("%w: NVML needs a build for Linux with cgo", ErrUnavailable)
}
