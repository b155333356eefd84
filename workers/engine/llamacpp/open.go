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

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/models/gguf"
	"github.com/baton/baton/workers/engine"
)

// Open loads a model and warms it up.
//
// It locks the calling goroutine to its OS thread until Close. That goroutine should make all of the engine's calls, because
// OpenMP keeps a separate thread pool for each thread that calls it.
func Open(ctx context.Context, c Config) (*Engine, error) { return openWithPartner(ctx, c, nil) }

// openWithPartner also creates the partner's context, unless partner is nil.
func openWithPartner(ctx context.Context, c Config, partner *partnerContext) (*Engine, error) {
	c.setDefaults()
	if err := c.validate(); err != nil {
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
	l := &loader{config: c, file: file, identity: identity, partner: partner}
	e, err := l.open(ctx)
	if err != nil {
		l.unloadModel()
		runtime.UnlockOSThread()
		return nil, err
	}
	return e, nil
}

// configureOpenMP sets OpenMP's environment variables. It must run before the library is loaded.
func configureOpenMP(c Config) error {
	// By default, a prefill worker's threads would spin for 200 ms after each prompt, on cores that a decode worker may share.
	_, userSet := os.LookupEnv("KMP_BLOCKTIME")
	if c.Prefill && !userSet {
		if err := os.Setenv("KMP_BLOCKTIME", "1"); err != nil {
			return err
		}
	}
	// A BLAS library has threads of its own, which llama.cpp's thread count does not limit.
	return os.Setenv("OMP_NUM_THREADS", strconv.Itoa(c.Threads))
}

// loader holds what Open needs only until the engine is ready.
type loader struct {
	config   Config
	file     *gguf.File
	identity gguf.Identity
	// partner is nil unless a Pair is being opened.
	partner *partnerContext

	gpus   []GPU
	budget *memoryBudget
	sizer  sizer
	// allocation is the one being tried and, once allocate has succeeded, the one in use.
	allocation allocation
	// model is nil while no weights are loaded.
	model *model

	kvTypeReason string
	warnings     []string
}

// open runs the steps of Open that call llama.cpp. After an error, the model may still be loaded.
func (l *loader) open(ctx context.Context) (*Engine, error) {
	if err := load(l.config.Library); err != nil {
		return nil, err
	}
	if err := l.chooseGPUs(); err != nil {
		return nil, err
	}
	if err := l.setUpSizing(); err != nil {
		return nil, err
	}
	usedBefore := bytesInUse(l.gpus)
	e, err := l.allocate(ctx)
	if err != nil {
		return nil, err
	}
	e.footprint = footprint{gpus: l.gpus, predicted: l.budget.predictedBytes(l.allocation), usedBefore: usedBefore}
	err = l.finish(ctx, e, l.config, l.allocation)
	e.info.KVTypeReason = l.kvTypeReason
	e.info.Warnings = l.warnings
	if err == nil && l.partner != nil {
		err = l.finishPartner(ctx)
	}
	if err != nil {
		e.freeContext()
		if l.partner != nil {
			l.partner.engine.freeContext()
		}
		return nil, err
	}
	return e, nil
}

func (l *loader) finishPartner(ctx context.Context) error {
	p := l.partner
	if err := l.finish(ctx, p.engine, p.config, p.allocation); err != nil {
		return err
	}
	info := &p.engine.info
	info.KVTypeReason = p.kvTypeReason
	info.Pauses = p.pauser.boundaries
	if info.Pauses == 0 {
		info.Warnings = []string{"this model's graph does not name its layers, so prefill yields to decode only between short chunks"}
	}
	return nil
}

// finish warms a new context up, and completes its Info.
func (l *loader) finish(ctx context.Context, e *Engine, c Config, a allocation) error {
	l.configure(e, c, a)
	sample, wholeBecause, err := warmUp(ctx, e)
	if err != nil {
		return fmt.Errorf("warm up: %w", err)
	}
	if wholeBecause != nil && (l.partner == nil || e != l.partner.engine) {
		l.warn("this model's KV moves whole, and only once a prompt has been computed: %v", wholeBecause)
	}
	e.info.BlockBytes = len(sample.block)
	e.buffers.blockBytes = len(sample.block)
	e.info.CheckpointSize = sample.checkpointSize(e.slots)
	l.setRollback(e, c, a)
	// A model's metadata does not reveal every way in which its state can be laid out, so the converter must parse a real one.
	format := nativeFormat(a.kvType())
	for _, state := range [][]byte{sample.block, sample.checkpoint} {
		if converter := &l.model.converter; converter.unsupported == nil && state != nil {
			_, converter.unsupported = e.Convert(state, format, format)
		}
	}
	e.info.Fingerprint = &batonv1.Fingerprint{
		Weights:       l.identity.Weights,
		Tokenizer:     l.identity.Tokenizer,
		Rope:          l.identity.RoPE,
		StateFormat:   stateFormat() + layoutSuffixes[e.layout],
		KvType:        format.Type,
		KvRotation:    format.Rotated,
		KvConvertible: l.model.converter.unsupported == nil,
		WholeState:    e.layout == wholeCheckpoint,
		Checkpoints:   e.layout != blocksOnly,
	}
	return nil
}

// layoutSuffixes keep workers of different layouts from exchanging KV.
var layoutSuffixes = map[stateLayout]string{blocksAndCheckpoint: "/checkpoints", wholeCheckpoint: "/whole"}

// setRollback says in the engine's Info which tokens it can take back.
func (l *loader) setRollback(e *Engine, c Config, a allocation) {
	switch {
	case e.layout == wholeCheckpoint:
		e.info.Rollback = engine.NeverRollsBack
	case !l.model.traits.recurrent:
		e.info.Rollback = engine.RollsBackRecent
	case a.snapshots > 0:
		e.info.Rollback = engine.RollsBackDrafts
		e.info.MaxDrafts = min(a.snapshots, cmp.Or(e.info.MaxDrafts, a.snapshots))
	default:
		e.info.Rollback = engine.NeverRollsBack
		if l.wantsSnapshots(c) {
			l.warn("speculation is off, since copies of the recurrent state would take too much memory; lower --slots to turn it on")
		}
	}
}

// wantsSnapshots reports whether snapshots of the recurrent state would let the engine speculate. With a sliding window beside
// that state, llama.cpp does not show whether the window could go back too.
func (l *loader) wantsSnapshots(c Config) bool {
	traits := l.model.traits
	return c.Speculate && !c.Prefill && traits.snapshots && traits.window == 0 && !traits.noRanges
}

func (l *loader) warn(format string, values ...any) {
	l.warnings = append(l.warnings, fmt.Sprintf(format, values...))
}

// chooseGPUs finds the configured GPUs, and falls back to a split mode that they support.
func (l *loader) chooseGPUs() (err error) {
	l.gpus, err = l.config.chooseGPUs(allGPUs())
	if err != nil {
		return err
	}
	if l.config.GPUSplitMode == "row" && !l.gpus[0].canSplitRows() {
		l.config.GPUSplitMode = "layer"
		l.warn("%s has no row split in this llama.cpp, so the model is split by layer; --gpu-split-mode tensor is the nearest",
			l.gpus[0].Backend)
	}
	return nil
}

// setUpSizing reads the free memory and the model's metadata, and refuses a model that cannot be sized or split as asked.
func (l *loader) setUpSizing() (err error) {
	c := l.config
	l.budget, err = newMemoryBudget(c, l.file, l.gpus)
	if err != nil {
		return err
	}
	arch := l.budget.arch
	if arch.MaximumContextLength == 0 || arch.BlockCount == 0 {
		// An unknown architecture may keep its metadata under other keys, and is then the more useful error.
		if err := dryRun(c, nil, smallestAllocation); errors.Is(err, errUnknownArchitecture) {
			return err
		}
		return fmt.Errorf("%s states no context length or no layers; convert it again", c.Model)
	}
	if c.GPUSplitMode == "tensor" && arch.AttentionHeadCountKV == 1 {
		return fmt.Errorf("%s has one KV head, which llama.cpp cannot split by tensor; use --gpu-split-mode layer", c.Model)
	}
	l.sizer = sizer{config: c, model: l.budget.modelSize(), onGPU: len(l.gpus) > 0, fitsGPUs: l.budget.fitsGPUs, fitsHost: l.budget.fitsHost}
	if l.partner != nil {
		l.budget.partner = sizer{config: l.partner.config, model: l.sizer.model, onGPU: l.sizer.onGPU}.beside
	}
	return nil
}

// allocate loads the model and creates its context, as large as the estimate allows. The estimate can be wrong, and another
// process can take memory in the meantime, so it retries with ever smaller allocations for as long as memory runs out.
func (l *loader) allocate(ctx context.Context) (*Engine, error) {
	l.allocation = l.sizer.minimal()
	var firstFailure error
	for {
		// After a failure, growing again would only repeat it.
		e, err := l.tryAllocation(ctx, firstFailure == nil)
		a := l.allocation
		if err == nil {
			if firstFailure != nil {
				l.warn("%v; the worker runs with %d tokens of KV space, %d slots, a batch of %d and %d layers on GPUs",
					firstFailure, a.cells, a.slots, a.batch, a.gpuLayers)
			}
			return e, nil
		}
		if _, mayBeMemory := errors.AsType[*allocationError](err); !mayBeMemory {
			return nil, err
		}
		weightsFailed := l.model == nil
		if firstFailure == nil {
			firstFailure = err
			// Even a dry run needs a little device memory.
			l.unloadModel()
			if err := dryRun(l.config, l.gpus, a); err != nil {
				return nil, err
			}
		}
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		smaller, ok := l.sizer.shrink(a, weightsFailed)
		if !ok {
			return nil, fmt.Errorf("%w; free some memory, or lower --gpu-layers, the context, slots or batch", err)
		}
		weightsMove := smaller.gpuLayers != a.gpuLayers || smaller.expertsOnCPU != a.expertsOnCPU
		if weightsMove {
			l.unloadModel()
		}
		l.allocation = smaller
	}
}

// tryAllocation creates a context for l.allocation, after loading the model if necessary. With grow set, it first enlarges
// the allocation to fill the free memory. That has to wait for the model, because the KV type is chosen by running it.
func (l *loader) tryAllocation(ctx context.Context, grow bool) (*Engine, error) {
	if l.model == nil {
		if err := l.prepareModel(ctx); err != nil {
			return nil, err
		}
	}
	if grow && l.wantsSnapshots(l.config) {
		l.allocation = l.sizer.growWithSnapshots(l.allocation)
	} else if grow {
		l.allocation = l.sizer.grow(l.allocation)
	}
	e, err := newEngine(l.model, contextParams(l.config, l.allocation), l.allocation)
	if err != nil || l.partner == nil {
		return e, err
	}
	if err := l.partner.create(l.model, l.budget.partner(l.allocation)); err != nil {
		e.freeContext()
		return nil, err
	}
	return e, nil
}

// prepareModel loads the weights, and sets the KV type in l.allocation.
func (l *loader) prepareModel(ctx context.Context) (err error) {
	l.model, err = loadModel(l.config, l.gpus, l.allocation, false)
	if err != nil {
		return err
	}
	if err := l.model.inspect(l.config, l.budget.arch); err != nil {
		// If even the smallest context does not fit, the weights must give way.
		l.unloadModel()
		return err
	}
	l.budget.withoutFlash = !l.model.attention.flash
	contextTokens := min(l.allocation.cells, int(l.budget.arch.MaximumContextLength))
	kvType, reason := chooseKVType(ctx, l.model, l.config, contextTokens)
	l.allocation.quantized = kvType == kvQ8
	l.kvTypeReason = reason
	if l.partner != nil {
		// A prefill context has f16 unless its config says otherwise. This only explains that, or checks the converter.
		_, l.partner.kvTypeReason = chooseKVType(ctx, l.model, l.partner.config, contextTokens)
	}
	return ctx.Err()
}

func (l *loader) unloadModel() {
	if l.model != nil {
		l.model.free()
		l.model = nil
	}
}

// configure sets the engine's options and the parts of its Info that follow from the allocation and the backend.
func (l *loader) configure(e *Engine, c Config, a allocation) {
	size := l.sizer.model
	attention := l.model.attention

	e.info.Name = "llamacpp"
	e.info.OnGPU = a.gpuLayers > 0
	if e.info.OnGPU {
		for _, gpu := range l.gpus {
			e.info.GPUs = append(e.info.GPUs, gpu.BusID)
		}
	}
	e.info.Placement = describePlacement(c, l.gpus, a, size)
	e.contextTokens = min(a.cells, size.context)
	e.info.Capacity.ContextTokens = int32(e.contextTokens)
	e.info.AttendsWholeCache = !attention.perSequence
	e.info.RandomWeights = l.file.HasRandomWeights()
	e.info.SamplingDefaults = samplingDefaults(l.model.handle)

	// Only the CPU's flash attention kernel for f16 is tiled. Recurrent layers would run the padding as a separate batch.
	usesTiledKernel := a.gpuLayers < size.layers && !a.quantized && attention.flash
	if usesTiledKernel && !l.model.traits.recurrent {
		e.padShortChunks = true
		e.info.ChunkTile = tileTokens
	}
	// For four or more tokens, the CPU rotates KV with another kernel, which rounds differently. Drafts would then change
	// the output of a seeded request even when it runs alone.
	if a.gpuLayers == 0 && nativeFormat(a.kvType()).Rotated {
		e.info.MaxDrafts = 2
	}
	switch {
	case attention.flash:
	case a.quantized:
		l.warn("this backend has no flash attention for this model, and q8_0 KV needs it, so attention runs on the CPU; use --kv-type f16")
	default:
		l.warn("this backend has no flash attention for this model, so long contexts are slower and take more memory")
	}
}

// describePlacement returns the text of Info.Placement.
func describePlacement(c Config, gpus []GPU, a allocation, model modelSize) string {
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
	parts := []string{fmt.Sprintf("%d of %d layers on %s", a.gpuLayers, model.layers, strings.Join(names, " + "))}
	if len(gpus) > 1 {
		parts = append(parts, "split by "+c.GPUSplitMode)
	}
	if spilled := model.layers - a.gpuLayers; spilled > 0 {
		parts = append(parts, fmt.Sprintf("%d spilled to the CPU", spilled))
	}
	if a.expertsOnCPU {
		parts = append(parts, "experts spilled to the CPU")
	}
	return strings.Join(append(parts, threads), ", ")
}
