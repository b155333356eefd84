package llamacpp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"

	"github.com/hybridgroup/yzma/pkg/llama"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/models/gguf"
)

// Open loads a model and warms it up. It locks the calling goroutine to its thread until
// Close, and that goroutine should make the engine's calls: OpenMP keeps a pool for each
// thread that calls it.
func Open(ctx context.Context, c Config) (*Engine, error) {
	if err := c.complete(); err != nil {
		return nil, err
	}
	file, err := gguf.Open(c.Model)
	if err != nil {
		return nil, err
	}
	identity, err := file.Identity(ctx, c.CacheDir)
	if err != nil {
		return nil, err
	}
	if err := configureOpenMP(c); err != nil {
		return nil, err
	}
	c.Model = file.Shards[0]
	runtime.LockOSThread()
	e := new(Engine)
	e.info.RandomWeights = file.HasRandomWeights()
	if err := e.open(ctx, c, file, identity); err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

// configureOpenMP must run before the library is loaded.
func configureOpenMP(c Config) error {
	// After a prompt, the threads would spin for 200 ms on cores that a decode worker may share.
	if _, chosen := os.LookupEnv("KMP_BLOCKTIME"); c.Prefill && !chosen {
		if err := os.Setenv("KMP_BLOCKTIME", "1"); err != nil {
			return err
		}
	}
	// For a BLAS library, which has threads of its own.
	return os.Setenv("OMP_NUM_THREADS", strconv.Itoa(c.Threads))
}

// nativeFormat is how a context of a KV type, made now, keeps its KV.
func nativeFormat(kvType string) kvtransfer.Format {
	unrotated, _ := strconv.Atoi(os.Getenv("LLAMA_ATTN_ROT_DISABLE"))
	return kvtransfer.Format{Type: kvType, Rotated: kvType != kvF16 && unrotated == 0}
}

func (e *Engine) fingerprint(identity gguf.Identity, format kvtransfer.Format) *batonv1.Fingerprint {
	return &batonv1.Fingerprint{
		Weights:       identity.Weights,
		Tokenizer:     identity.Tokenizer,
		Rope:          identity.RoPE,
		StateFormat:   stateFormat(),
		KvType:        format.Type,
		KvRotation:    format.Rotated,
		KvConvertible: e.converter.refusal == nil,
		WholeState:    e.info.WholeState,
	}
}

func (e *Engine) open(ctx context.Context, c Config, file *gguf.File, identity gguf.Identity) error {
	if err := load(c.Library); err != nil {
		return err
	}
	gpus, err := c.chooseGPUs(allGPUs())
	if err != nil {
		return err
	}
	if c.GPUSplitMode == "row" && !gpus[0].canSplitRows() {
		c.GPUSplitMode = "layer"
		e.warn("%s has no row split in this llama.cpp, so the model is split by layer; --gpu-split-mode tensor is the nearest", gpus[0].Backend)
	}
	memory, err := newBudget(c, file, gpus)
	if err != nil {
		return err
	}
	if memory.arch.MaximumContextLength == 0 || memory.arch.BlockCount == 0 {
		return unknownArchitecture(c, fmt.Errorf("%s states no context length or no layers; convert it again", c.Model))
	}
	if c.GPUSplitMode == "tensor" && memory.arch.AttentionHeadCountKV == 1 {
		return fmt.Errorf("%s has one KV head, which llama.cpp cannot split by tensor; use --gpu-split-mode layer", c.Model)
	}
	e.footprint = footprint{gpus: gpus, usedBefore: bytesInUse(gpus)}
	sizes := sizer{config: c, model: memory.facts(), onGPU: len(gpus) > 0, gpusHold: memory.gpusHold, hostHolds: memory.hostHolds}
	s, err := e.allocate(ctx, sizes, memory, gpus)
	if err != nil {
		return err
	}

	e.describe(c, gpus, s, sizes.model)
	host, gpu := memory.estimate(s)
	e.footprint.predicted = gpu.total()
	if len(gpus) == 0 {
		e.footprint.predicted = host.total()
	}
	format := nativeFormat(s.kvType())
	if err := e.warmUp(ctx, format); err != nil {
		return err
	}
	e.info.Fingerprint = e.fingerprint(identity, format)
	return nil
}

// allocate loads the model and makes its context. The estimate can be wrong, and another process
// can take memory meanwhile, so it goes on to ever smaller shapes while memory runs out.
func (e *Engine) allocate(ctx context.Context, sizes sizer, memory *budget, gpus []GPU) (shape, error) {
	c, s := sizes.config, sizes.place()
	var firstFailure error
	for {
		var err error
		if e.model == 0 {
			s, err = e.prepareModel(ctx, c, memory, gpus, s)
			// After a failure, growing would only repeat it.
			if err == nil && firstFailure == nil {
				s = sizes.grow(s)
			}
		}
		if err == nil {
			err = e.createContext(contextParams(c, s), s)
		}
		if _, mayShrink := errors.AsType[*allocationError](err); !mayShrink {
			if err == nil && firstFailure != nil {
				e.warn("%v; the worker runs with %d tokens of KV space, %d slots, a batch of %d and %d layers on GPUs", firstFailure, s.cells, s.slots, s.batch, s.gpuLayers)
			}
			return s, err
		}
		weightsFailed := e.model == 0
		if firstFailure == nil {
			firstFailure = err
			// The dry run needs a little device memory too.
			e.freeModel()
			if err := dryRun(c, gpus, s); err != nil {
				return s, err
			}
		}
		// Weights that did not load need fewer layers, whatever the context.
		smaller, ok := sizes.shrink(s, weightsFailed)
		if !ok || ctx.Err() != nil {
			return s, cmp.Or(ctx.Err(), fmt.Errorf("%w; free some memory, or lower --gpu-layers, the context, slots or batch", err))
		}
		if smaller.gpuLayers != s.gpuLayers || smaller.expertsOnCPU != s.expertsOnCPU {
			e.freeModel()
		}
		s = smaller
	}
}

// prepareModel loads the weights and learns what the backend can do with them. It returns s with the KV type to use.
func (e *Engine) prepareModel(ctx context.Context, c Config, memory *budget, gpus []GPU, s shape) (shape, error) {
	if err := e.loadModel(c, gpus, s, false); err != nil {
		return s, err
	}
	e.vocabulary = newVocabulary(e.model)
	e.window = int(llama.ModelNSWA(e.model))
	e.info.WholeState = e.recurrent() || e.window > 0
	e.converter = newConverter(memory.arch, modelTraits{window: e.window > 0, recurrent: e.recurrent(), multiAxisRoPE: e.multiAxisRoPE()})

	var err error
	e.attention, err = e.probeAttention(c)
	if err != nil {
		e.freeModel()
		return s, err
	}
	memory.withoutFlash = !e.attention.flash
	var kvType string
	kvType, e.info.KVTypeReason = e.settleKVType(ctx, c, min(s.cells, int(memory.arch.MaximumContextLength)))
	s.quantized = kvType == kvQ8
	return s, ctx.Err()
}

// describe completes the engine's Info for the shape that it runs with.
func (e *Engine) describe(c Config, gpus []GPU, s shape, model modelFacts) {
	e.info.Name, e.info.OnGPU = "llamacpp", s.gpuLayers > 0
	if e.info.OnGPU {
		for _, gpu := range gpus {
			e.info.GPUs = append(e.info.GPUs, gpu.BusID)
		}
	}
	e.info.Placement = describePlacement(c, gpus, s, model)
	e.info.Capacity.ContextTokens = int32(min(s.cells, model.context))
	e.info.AttendsWholeCache = !e.attention.perSequence

	// Only the CPU's f16 kernel has tiles, and recurrent layers would run padding as a batch of its own.
	e.padShortChunks = s.gpuLayers < model.layers && !s.quantized && e.attention.flash && !e.recurrent()
	if e.padShortChunks {
		e.info.LeastChunk = tileTokens
	}
	// From four tokens on, the CPU rotates KV with another kernel, and a seed would no longer fix a lone answer.
	if s.gpuLayers == 0 && nativeFormat(s.kvType()).Rotated {
		e.info.MostDrafts = 2
	}
	switch {
	case e.attention.flash:
	case s.quantized:
		e.warn("this backend has no flash attention for this model, and q8_0 KV needs it, so attention runs on the CPU; use --kv-type f16")
	default:
		e.warn("this backend has no flash attention for this model, so long contexts are slower and take more memory")
	}
}

func (e *Engine) warn(format string, values ...any) {
	e.info.Warnings = append(e.info.Warnings, fmt.Sprintf(format, values...))
}

func (e *Engine) multiAxisRoPE() bool {
	kind := llama.ModelRopeType(e.model)
	return kind == llama.RoPETypeMROPE || kind == llama.RoPETypeIMROPE
}

func (e *Engine) recurrent() bool {
	return llama.ModelIsRecurrent(e.model) || llama.ModelIsHybrid(e.model)
}

func describePlacement(c Config, gpus []GPU, s shape, model modelFacts) string {
	threads := fmt.Sprintf("%d threads", c.Threads)
	if c.Threads == 1 {
		threads = "1 thread"
	}
	if len(gpus) == 0 {
		return "CPU, " + threads
	}
	names := make([]string, len(gpus))
	for i, gpu := range gpus {
		names[i] = fmt.Sprintf("GPU %d (%s, %s)", gpu.number, gpu.Description, gpu.Backend)
	}
	parts := []string{fmt.Sprintf("%d of %d layers on %s", s.gpuLayers, model.layers, strings.Join(names, " + "))}
	if len(gpus) > 1 {
		parts = append(parts, "split by "+c.GPUSplitMode)
	}
	if spilled := model.layers - s.gpuLayers; spilled > 0 {
		parts = append(parts, fmt.Sprintf("%d spilled to the CPU", spilled))
	}
	if s.expertsOnCPU {
		parts = append(parts, "experts spilled to the CPU")
	}
	return strings.Join(append(parts, threads), ", ")
}

// Close frees the model. No other call may be under way.
func (e *Engine) Close() {
	e.free()
	runtime.UnlockOSThread()
}
