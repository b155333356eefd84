package llamacpp

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/hybridgroup/yzma/pkg/llama"
)

// Config says which model to load, and where. A zero number or an empty name takes a default.
type Config struct {
	// Library is the directory of llama.cpp's shared libraries.
	Library string
	// Model is the path of a GGUF file, or of any shard of one.
	Model string
	// CacheDir is where the model's digests are cached.
	CacheDir string
	// Prefill selects the defaults for a prefill worker instead of those for a decode worker.
	Prefill bool
	// Elastic gives a prefill worker the KV space and the slots of a decode worker, since it may get streams too.
	Elastic bool
	// Speculate asks for the memory in which a recurrent state can take back draft tokens.
	Speculate bool

	// Context is the size of the KV cache in tokens, which all sequences share.
	Context int
	// Slots is the most sequences at once.
	Slots int
	// Batch is the most tokens in a prefill chunk.
	Batch   int
	Threads int
	// KVType is "f16", "q8_0", or "auto" to have Open time both and choose.
	KVType string

	// GPUs are indexes into Build.GPUs. Nil selects all GPUs, and an empty slice selects none.
	GPUs []int
	// Devices is Isolation.Devices if this process was started with an Isolation's environment: the name that each of GPUs
	// has here.
	Devices []string
	// GPULayers is how many layers go on the GPUs. The default is as many as fit.
	GPULayers int
	// GPUSplitMode is "layer", "row" or "tensor".
	GPUSplitMode string
	// TensorSplit has each GPU's share of the model.
	TensorSplit []float32
	// CPUMoE keeps the experts of a mixture-of-experts model on the CPU.
	CPUMoE bool
	// GPUShare and HostShare are the fractions of memory that the default sizes may use. They are below 1 if several workers
	// share a device.
	GPUShare, HostShare float64
}

// The values of Config.KVType.
const (
	kvF16  = "f16"
	kvQ8   = "q8_0"
	kvAuto = "auto"
)

var (
	kvTypes    = map[string]llama.GGMLType{kvF16: llama.GGMLTypeF16, kvQ8: llama.GGMLTypeQ8_0}
	splitModes = map[string]llama.SplitMode{"layer": llama.SplitModeLayer, "row": llama.SplitModeRow, "tensor": llama.SplitModeTensor}
)

const (
	// A llama.cpp context holds at most 256 sequences, and one of them is the engine's scratch sequence.
	maxSlots   = 255
	maxContext = 1 << 26
	maxBatch   = 1 << 15
	maxThreads = 512
)

// setDefaults fills in the defaults that do not depend on the model or on free memory. The sizer chooses the others.
func (c *Config) setDefaults() {
	c.KVType = cmp.Or(c.KVType, kvF16)
	c.GPUSplitMode = cmp.Or(c.GPUSplitMode, "layer")
	c.Threads = cmp.Or(c.Threads, 1)
	c.GPUShare = cmp.Or(c.GPUShare, 1)
	c.HostShare = cmp.Or(c.HostShare, 1)
}

func (c *Config) validate() error {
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

// chooseGPUs returns the GPUs that c selects out of all backends' devices. It resets c's split settings if they do not
// apply.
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
	// Prefill and decode workers get the same split settings, so a worker with at most one GPU ignores them.
	if len(chosen) <= 1 {
		c.TensorSplit = nil
		c.GPUSplitMode = "layer"
	}
	if len(c.TensorSplit) > 0 && len(c.TensorSplit) != len(chosen) {
		return nil, fmt.Errorf("the tensor split has %d shares for %d GPUs", len(c.TensorSplit), len(chosen))
	}
	return chosen, nil
}

// isolatedGPUs finds the GPUs named in c.Devices, and gives them the numbers that they have outside this process.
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
