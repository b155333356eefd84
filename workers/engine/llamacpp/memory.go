package llamacpp

import (
	"fmt"
	"math"
	"regexp"

	parser "github.com/gpustack/gguf-parser-go"
	"github.com/hybridgroup/yzma/pkg/llama"
	"github.com/shirou/gopsutil/v4/mem"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/baton/baton/services/gguf"
)

const (
	// The rest is for the estimate's error and the driver.
	usableGPUMemory = 0.9
	// The rest is for the block store and other programs.
	usableHostMemory = 0.5
)

var expertTensors = regexp.MustCompile(`\.ffn_(up|down|gate|gate_up)_(ch)?exps`)

// budget judges shapes against the memory that this worker may take.
type budget struct {
	file        *gguf.File
	layers      int
	expertBytes float64
	gpuBytes    float64 // of all GPUs, when the first of them is full
	hostBytes   float64
	gpus        int
}

func newBudget(c Config, file *gguf.File, gpus []GPU) (*budget, error) {
	b := &budget{
		file:   file,
		layers: int(file.Architecture().BlockCount) + 1,
		gpus:   len(gpus),
	}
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
		usable := min(float64(free), float64(total)*c.GPUShare) * usableGPUMemory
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

func (b *budget) estimate(s shape) (host, gpu usage) {
	kvType := parser.GGMLTypeF16
	if s.quantized {
		kvType = parser.GGMLTypeQ8_0
	}
	devices := b.file.EstimateLLaMACppRun(
		parser.WithFlashAttention(),
		parser.WithLLaMACppOffloadLayers(uint64(s.gpuLayers)),
		parser.WithLLaMACppContextSize(int32(s.cells)),
		parser.WithParallelSize(int32(s.slots)),
		parser.WithLLaMACppLogicalBatchSize(int32(s.batch)),
		parser.WithLLaMACppPhysicalBatchSize(int32(s.batch)),
		parser.WithLLaMACppCacheKeyType(kvType),
		parser.WithLLaMACppCacheValueType(kvType),
	).Devices
	sum := func(d parser.LLaMACppRunDeviceUsage) usage {
		return usage{float64(d.Weight.Sum()), float64(d.KVCache.Sum()), float64(d.Computation.Sum())}
	}
	host, gpu = sum(devices[0]), sum(devices[1])
	if s.expertsOnCPU {
		moved := b.expertBytes * min(1, float64(s.gpuLayers)/float64(b.layers-1))
		host.weights, gpu.weights = host.weights+moved, gpu.weights-moved
	}
	return host, gpu
}

func (b *budget) gpusHold(s shape) bool {
	_, gpu := b.estimate(s)
	return gpu.weights+gpu.kv+gpu.compute*float64(b.gpus) <= b.gpuBytes
}

// hostHolds counts the weights once for all workers, since they map one file.
func (b *budget) hostHolds(share float64) func(shape) bool {
	return func(s shape) bool {
		host, _ := b.estimate(s)
		return host.kv == 0 || host.kv <= (b.hostBytes-host.weights)*usableHostMemory*share
	}
}
