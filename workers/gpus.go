package workers

import (
	"errors"
	"fmt"
	"slices"

	"github.com/baton/baton/services/host/gpu"
)

// openGPUs watches the GPUs that the operator named, or else those that the engine uses.
// It returns nil if there is nothing to watch, and fails only for a GPU that the operator named.
func openGPUs(c Config, used []string) (*gpu.Monitor, error) {
	devices := c.GPUs
	if len(devices) == 0 {
		devices = used
	}
	if len(devices) == 0 {
		return nil, nil
	}
	monitor, err := gpu.Open(devices)
	switch {
	case err == nil:
	case errors.Is(err, gpu.ErrUnavailable):
		// The command that starts the workers says once, for all of them, that NVML is missing.
	case len(c.GPUs) > 0:
		return nil, fmt.Errorf("--nvml-gpus: %w", err)
	case slices.Contains(devices, ""):
		c.Log.Warn("the engine does not tell its GPUs' bus ids, so they are not watched; name them with --nvml-gpus")
	default:
		c.Log.Warn("the engine's GPUs are not watched; name them with --nvml-gpus", "error", err)
	}
	return monitor, nil
}
