package llamacpp

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/hybridgroup/yzma/pkg/llama"
)

// Config says what to load and where. A zero number or empty name takes a default.
type Config struct {
	Library  string
	Model    string
	CacheDir string
	Prefill  bool // the role, which the defaults follow

	Context int // KV space in tokens, for all sequences together
	Slots   int
	Batch   int
	Threads int
	KVType  string // f16, q8_0, or auto to have Open choose

	// GPUs are places in Build.GPUs. Nil is all of them; empty is none.
	GPUs []int
	// Devices are their names, in a process that an Isolation has set up.
	Devices      []string
	GPULayers    int
	GPUSplitMode string
	TensorSplit  []float32
	CPUMoE       bool
	// The parts of GPU and host memory that defaults may count on.
	GPUShare, HostShare float64
}

const kvF16, kvQ8, kvAuto = "f16", "q8_0", "auto"

var (
	kvTypes    = map[string]llama.GGMLType{kvF16: llama.GGMLTypeF16, kvQ8: llama.GGMLTypeQ8_0}
	splitModes = map[string]llama.SplitMode{"layer": llama.SplitModeLayer, "row": llama.SplitModeRow, "tensor": llama.SplitModeTensor}
)

const (
	// llama.cpp holds 256 sequences, and one is the scratch sequence.
	maxSlots   = 255
	maxContext = 1 << 26
	maxBatch   = 1 << 15
	maxThreads = 512
)

// complete fills in the defaults that need no model, and checks the rest.
func (c *Config) complete() error {
	c.KVType, c.GPUSplitMode = cmp.Or(c.KVType, kvF16), cmp.Or(c.GPUSplitMode, "layer")
	c.Threads, c.GPUShare, c.HostShare = cmp.Or(c.Threads, 1), cmp.Or(c.GPUShare, 1), cmp.Or(c.HostShare, 1)
	_, knownType := kvTypes[c.KVType]
	_, knownMode := splitModes[c.GPUSplitMode]
	switch {
	case !knownType && c.KVType != kvAuto:
		return fmt.Errorf("the KV type must be auto, f16 or q8_0, not %q", c.KVType)
	case !knownMode:
		return fmt.Errorf("the GPU split mode must be layer, row or tensor, not %q", c.GPUSplitMode)
	case c.Slots < 0 || c.Slots > maxSlots:
		return fmt.Errorf("slots must be 1 to %d, not %d", maxSlots, c.Slots)
	case c.Context != 0 && (c.Context < tileTokens || c.Context > maxContext):
		return fmt.Errorf("the context must be %d to %d tokens, not %d", tileTokens, maxContext, c.Context)
	case c.Batch < 0 || c.Batch%tileTokens != 0 || c.Batch > maxBatch:
		return fmt.Errorf("the batch must be a multiple of %d up to %d, not %d", tileTokens, maxBatch, c.Batch)
	case c.Threads < 0 || c.Threads > maxThreads:
		return fmt.Errorf("threads must be 1 to %d, not %d", maxThreads, c.Threads)
	case c.GPULayers < 0:
		return errors.New("the number of GPU layers cannot be negative; leave it out to offload all that fit")
	case !(c.GPUShare > 0 && c.GPUShare <= 1 && c.HostShare > 0 && c.HostShare <= 1):
		return errors.New("a share of memory must be above 0 and at most 1")
	case len(c.TensorSplit) > 0 && !(slices.Min(c.TensorSplit) >= 0 && slices.Max(c.TensorSplit) > 0):
		return errors.New("the tensor split needs shares of 0 or more, and one above 0")
	}
	return nil
}

// chooseGPUs returns the devices that c names, from those of all backends.
func (c *Config) chooseGPUs(all []GPU) (chosen []GPU, err error) {
	switch {
	case len(c.Devices) > 0:
		chosen, err = c.isolatedGPUs(all)
	case c.GPUs != nil:
		chosen, err = pick(distinctGPUs(all), c.GPUs)
	default:
		chosen = distinctGPUs(all)
	}
	if err != nil {
		return nil, err
	}
	// One setting serves both roles, and a role on a single device has nothing to split.
	if len(chosen) <= 1 {
		c.TensorSplit, c.GPUSplitMode = nil, "layer"
	}
	if len(c.TensorSplit) > 0 && len(c.TensorSplit) != len(chosen) {
		return nil, fmt.Errorf("the tensor split has %d shares for %d GPUs", len(c.TensorSplit), len(chosen))
	}
	return chosen, nil
}

// isolatedGPUs finds c.Devices, and gives them the numbers that they have outside this process.
func (c *Config) isolatedGPUs(all []GPU) (chosen []GPU, err error) {
	for i, name := range c.Devices {
		at := slices.IndexFunc(all, func(g GPU) bool { return g.Name == name })
		if at < 0 || i >= len(c.GPUs) {
			return nil, fmt.Errorf("the GPU %s is gone since the engine was inspected; see `baton doctor`", name)
		}
		gpu := all[at]
		gpu.number = c.GPUs[i]
		chosen = append(chosen, gpu)
	}
	return chosen, nil
}
