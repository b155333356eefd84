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
	// UsableGPUMemory is the part of a GPU's free memory that sizing fills. The rest is for the estimate's error and the driver.
	UsableGPUMemory = 0.9
	// The rest is for the block store and other programs.
	usableHostMemory = 0.5
)

var expertTensors = regexp.MustCompile(`\.ffn_(up|down|gate|gate_up)_(ch)?exps`)

// budget judges shapes against the memory that this worker may take.
type budget struct {
	file        *gguf.File
	arch        parser.GGUFArchitecture
	prefill     bool
	layers      int
	expertBytes float64
	// withoutFlash is set if attention needs a buffer for all its scores.
	withoutFlash bool

	gpus      int
	gpuBytes  float64 // of all GPUs, when the first of them is full
	hostBytes float64
	hostShare float64
}

func newBudget(c Config, file *gguf.File, gpus []GPU) (*budget, error) {
	b := &budget{file: file, arch: file.Architecture(), prefill: c.Prefill, gpus: len(gpus), hostShare: c.HostShare}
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
	split := math.Inf(1)
	for i, gpu := range gpus {
		free, total := llama.GGMLBackendDeviceMemory(gpu.device)
		usable := min(float64(free), float64(total)*c.GPUShare) * UsableGPUMemory
		b.gpuBytes += usable
		if shares > 0 && c.TensorSplit[i] > 0 {
			split = min(split, usable*shares/float64(c.TensorSplit[i]))
		}
	}
	b.gpuBytes = min(b.gpuBytes, split)
	return b, nil
}

// usage is in bytes.
type usage struct{ weights, kv, compute float64 }

func (u usage) total() float64 { return u.weights + u.kv + u.compute }

// estimate is gguf-parser-go's, corrected where llama.cpp does otherwise. gpu is of all GPUs together.
func (b *budget) estimate(s shape) (host, gpu usage) {
	kvType := parser.GGMLTypeF16
	if s.quantized {
		kvType = parser.GGMLTypeQ8_0
	}
	options := []parser.GGUFRunEstimateOption{
		parser.WithLLaMACppOffloadLayers(uint64(s.gpuLayers)),
		parser.WithLLaMACppContextSize(int32(s.cells)),
		// The scratch sequence has a window and a recurrent state too.
		parser.WithParallelSize(int32(s.slots + 1)),
		parser.WithLLaMACppLogicalBatchSize(int32(s.batch)),
		parser.WithLLaMACppPhysicalBatchSize(int32(s.batch)),
		parser.WithLLaMACppCacheKeyType(kvType),
		parser.WithLLaMACppCacheValueType(kvType),
	}
	if !b.withoutFlash || s.quantized {
		options = append(options, parser.WithFlashAttention())
	}
	devices := b.file.EstimateLLaMACppRun(options...).Devices
	sum := func(d parser.LLaMACppRunDeviceUsage) usage {
		return usage{float64(d.Weight.Sum()), float64(d.KVCache.Sum()) * b.latentCorrection(), float64(d.Computation.Sum() - d.Computation.Output)}
	}
	host, gpu = sum(devices[0]), sum(devices[1])
	gpu.compute *= float64(b.gpus)

	// The parser puts the logits on the host. llama.cpp reserves them beside the output layer, which is the first to be offloaded.
	const logitBytes = 4
	logits := float64(b.arch.VocabularyLength) * float64(s.outputs(b.prefill)) * logitBytes
	if s.gpuLayers > 0 {
		gpu.compute += logits
	} else {
		host.compute += logits
	}
	if s.expertsOnCPU {
		moved := b.expertBytes * min(1, float64(s.gpuLayers)/float64(b.layers-1))
		host.weights, gpu.weights = host.weights+moved, gpu.weights-moved
	}
	return host, gpu
}

// latentCorrection is for latent attention (MLA). The parser counts a decompressed head's K and V,
// while llama.cpp keeps one compressed row of the key's length: 576 values for DeepSeek, not 320.
func (b *budget) latentCorrection() float64 {
	if b.arch.AttentionKeyLengthMLA == 0 || b.arch.AttentionValueLengthMLA == 0 {
		return 1
	}
	return float64(b.arch.AttentionKeyLength) / float64(b.arch.AttentionKeyLengthMLA+b.arch.AttentionValueLengthMLA)
}

// slotCells returns how many cells of KV space take as much memory as one more slot.
func (b *budget) slotCells() int {
	// A window's cache never outgrows the KV space, so that must be large here.
	const cells, slots = 1 << 22, 8
	kv := func(cells, slots int) float64 {
		host, _ := b.estimate(shape{cells: cells, slots: slots, batch: tileTokens})
		return host.kv
	}
	base := kv(cells, slots)
	perCell := (kv(2*cells, slots) - base) / cells
	perSlot := (kv(cells, 2*slots) - base) / slots
	if perCell <= 0 {
		// A purely recurrent model's KV space is free.
		return 0
	}
	return int(perSlot / perCell)
}

func (b *budget) facts() modelFacts {
	return modelFacts{layers: b.layers, context: int(min(b.arch.MaximumContextLength, maxContext)), hasExperts: b.expertBytes > 0, slotCells: b.slotCells()}
}

func (b *budget) gpusHold(s shape) bool {
	_, gpu := b.estimate(s)
	return gpu.total() <= b.gpuBytes
}

// hostHolds counts the weights once for all workers, since they map one file.
func (b *budget) hostHolds(s shape) bool {
	host, _ := b.estimate(s)
	return host.kv == 0 || host.kv <= (b.hostBytes-host.weights)*usableHostMemory*b.hostShare
}

// bytesInUse reads the GPUs' used memory, or without GPUs this process's resident memory. It is 0 if that cannot be read.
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

// footprint is what an engine was expected to take on its GPUs, or without any on the host.
type footprint struct {
	gpus                  []GPU
	predicted, usedBefore float64
}

// Memory returns the bytes that sizing predicted, and how many more are now in use than before the model was loaded.
func (e *Engine) Memory() (predicted, measured float64) {
	return e.footprint.predicted, bytesInUse(e.footprint.gpus) - e.footprint.usedBefore
}
