package llamacpp

import (
	"fmt"
	"math"
	"os"
	"regexp"

	"github.com/KimMachineGun/automemlimit/memlimit"
	parser "github.com/gpustack/gguf-parser-go"
	"github.com/hybridgroup/yzma/pkg/llama"
	"github.com/shirou/gopsutil/v4/mem"
	"github.com/shirou/gopsutil/v4/process"

	"github.com/baton/baton/services/models/gguf"
)

const (
	// UsableGPUMemory is the fraction of a GPU's free memory that sizing fills. The rest is left for the driver and for errors
	// in the estimate.
	UsableGPUMemory = 0.9
	// usableHostMemory is the fraction of the host's free memory that KV caches may take. The rest is left for the block store
	// and for other programs.
	usableHostMemory = 0.5
)

// expertTensors matches the names of the experts' weights in a mixture-of-experts model.
var expertTensors = regexp.MustCompile(`\.ffn_(up|down|gate|gate_up)_(ch)?exps`)

// memoryBudget estimates the memory that an allocation takes, and compares it with the memory that this worker may use.
type memoryBudget struct {
	file    *gguf.File
	arch    parser.GGUFArchitecture
	prefill bool
	// partner, if set, returns the allocation of the prefill context that goes with a decode context's.
	partner func(allocation) allocation
	// layers includes the output layer.
	layers      int
	expertBytes float64
	// withoutFlash is set if the backend has no flash attention for the model, so that attention needs a buffer for all its scores.
	withoutFlash bool

	gpus int
	// gpuBytes is the usable memory of all GPUs together. With a tensor split, it is what they hold when the first one is full.
	gpuBytes float64
	// hostBytes is the host's available memory, of which this worker may use hostShare.
	hostBytes float64
	hostShare float64
}

func newMemoryBudget(c Config, file *gguf.File, gpus []GPU) (*memoryBudget, error) {
	b := &memoryBudget{file: file, arch: file.Architecture(), prefill: c.Prefill, gpus: len(gpus), hostShare: c.HostShare}
	b.layers = int(b.arch.BlockCount) + 1
	for _, tensor := range file.TensorInfos.Search(expertTensors) {
		b.expertBytes += float64(tensor.Bytes())
	}
	host, err := mem.VirtualMemory()
	if err != nil {
		return nil, fmt.Errorf("read the free memory: %w", err)
	}
	if limit, err := memlimit.FromCgroup(); err == nil {
		host.Available = min(host.Available, limit)
	}
	b.hostBytes = float64(host.Available)

	var shares float64
	for _, share := range c.TensorSplit {
		shares += float64(share)
	}
	splitLimit := math.Inf(1)
	for i, gpu := range gpus {
		free, total := llama.GGMLBackendDeviceMemory(gpu.device)
		usable := min(float64(free), float64(total)*c.GPUShare) * UsableGPUMemory
		b.gpuBytes += usable
		if shares > 0 && c.TensorSplit[i] > 0 {
			splitLimit = min(splitLimit, usable*shares/float64(c.TensorSplit[i]))
		}
	}
	b.gpuBytes = min(b.gpuBytes, splitLimit)
	return b, nil
}

// usage is an amount of memory in bytes, by what it holds.
type usage struct{ weights, kv, compute float64 }

func (u usage) total() float64 { return u.weights + u.kv + u.compute }

// withContext adds another context on the same weights.
func (u usage) withContext(other usage) usage {
	return usage{weights: u.weights, kv: u.kv + other.kv, compute: u.compute + other.compute}
}

// estimate returns the memory that an allocation and any partner's take on the host, and on all GPUs together.
func (b *memoryBudget) estimate(a allocation) (host, gpu usage) {
	host, gpu = b.estimateContext(a, b.prefill)
	if b.partner != nil {
		partnerHost, partnerGPU := b.estimateContext(b.partner(a), true)
		host = host.withContext(partnerHost)
		gpu = gpu.withContext(partnerGPU)
	}
	return host, gpu
}

// estimateContext is gguf-parser-go's estimate for the weights and one context, corrected where llama.cpp behaves differently.
func (b *memoryBudget) estimateContext(a allocation, prefill bool) (host, gpu usage) {
	kvType := parser.GGMLTypeF16
	if a.quantized {
		kvType = parser.GGMLTypeQ8_0
	}
	options := []parser.GGUFRunEstimateOption{
		parser.WithLLaMACppOffloadLayers(uint64(a.gpuLayers)),
		parser.WithLLaMACppContextSize(int32(a.cells)),
		// The scratch sequence has a sliding window and a recurrent state too, and each snapshot is another recurrent state.
		parser.WithParallelSize(int32((a.slots + 1) * (1 + a.snapshots))),
		parser.WithLLaMACppLogicalBatchSize(int32(a.batch)),
		parser.WithLLaMACppPhysicalBatchSize(int32(a.batch)),
		parser.WithLLaMACppCacheKeyType(kvType),
		parser.WithLLaMACppCacheValueType(kvType),
	}
	if !b.withoutFlash || a.quantized {
		options = append(options, parser.WithFlashAttention())
	}
	devices := b.file.EstimateLLaMACppRun(options...).Devices
	sum := func(d parser.LLaMACppRunDeviceUsage) usage {
		return usage{
			weights: float64(d.Weight.Sum()),
			kv:      float64(d.KVCache.Sum()) * b.latentCorrection(),
			compute: float64(d.Computation.Sum() - d.Computation.Output),
		}
	}
	host = sum(devices[0])
	gpu = sum(devices[1])
	gpu.compute *= float64(b.gpus)

	// gguf-parser-go counts the logits on the host. llama.cpp reserves them on the device of the output layer, which is the
	// first layer to be offloaded.
	const logitBytes = 4
	logits := float64(b.arch.VocabularyLength) * float64(a.maxLogitRows(prefill)) * logitBytes
	if a.gpuLayers > 0 {
		gpu.compute += logits
	} else {
		host.compute += logits
	}
	if a.expertsOnCPU {
		moved := b.expertBytes * min(1, float64(a.gpuLayers)/float64(b.layers-1))
		host.weights += moved
		gpu.weights -= moved
	}
	return host, gpu
}

// latentCorrection returns the factor by which gguf-parser-go underestimates the KV of latent attention (MLA). It counts
// one decompressed head's K and V, but llama.cpp keeps one compressed row of the key's length: for DeepSeek, 576 values
// instead of 320.
func (b *memoryBudget) latentCorrection() float64 {
	if b.arch.AttentionKeyLengthMLA == 0 || b.arch.AttentionValueLengthMLA == 0 {
		return 1
	}
	return float64(b.arch.AttentionKeyLength) / float64(b.arch.AttentionKeyLengthMLA+b.arch.AttentionValueLengthMLA)
}

// slotCells returns the memory of one slot's own sliding window or recurrent state, as an equivalent number of cells.
func (b *memoryBudget) slotCells() int {
	// A sliding window's cache never grows beyond the number of cells, so that number must be large here.
	const cells, slots = 1 << 22, 8
	kv := func(cells, slots int) float64 {
		host, _ := b.estimate(allocation{cells: cells, slots: slots, batch: tileTokens})
		return host.kv
	}
	base := kv(cells, slots)
	perCell := (kv(2*cells, slots) - base) / cells
	perSlot := (kv(cells, 2*slots) - base) / slots
	if perCell <= 0 {
		// A purely recurrent model has no KV cache, so its cells take no memory.
		return 0
	}
	return int(perSlot / perCell)
}

func (b *memoryBudget) modelSize() modelSize {
	return modelSize{
		layers:     b.layers,
		context:    int(min(b.arch.MaximumContextLength, maxContext)),
		hasExperts: b.expertBytes > 0,
		slotCells:  b.slotCells(),
	}
}

func (b *memoryBudget) fitsGPUs(a allocation) bool {
	_, gpu := b.estimate(a)
	return gpu.total() <= b.gpuBytes
}

// fitsHost does not multiply the weights by the number of workers, because all workers map the same file.
func (b *memoryBudget) fitsHost(a allocation) bool {
	host, _ := b.estimate(a)
	return host.kv == 0 || host.kv <= (b.hostBytes-host.weights)*usableHostMemory*b.hostShare
}

// predictedBytes returns the memory that an allocation takes on the GPUs, or on the host if there are none.
func (b *memoryBudget) predictedBytes(a allocation) float64 {
	host, gpu := b.estimate(a)
	if b.gpus == 0 {
		return host.total()
	}
	return gpu.total()
}

// bytesInUse returns the GPUs' used memory or, without GPUs, this process's resident memory. It returns 0 if that cannot
// be read.
func bytesInUse(gpus []GPU) (used float64) {
	for _, gpu := range gpus {
		free, total := llama.GGMLBackendDeviceMemory(gpu.device)
		used += float64(total) - float64(free)
	}
	if len(gpus) > 0 {
		return used
	}
	memory, err := (&process.Process{Pid: int32(os.Getpid())}).MemoryInfo()
	if err != nil {
		return 0
	}
	return float64(memory.RSS)
}

// footprint is what Engine.Memory needs to compare the estimate with the memory that the engine really takes.
type footprint struct {
	gpus                  []GPU
	predicted, usedBefore float64
}
