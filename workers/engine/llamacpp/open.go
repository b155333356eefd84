package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"unsafe"

	"github.com/hybridgroup/yzma/pkg/llama"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/gguf"
	"github.com/baton/baton/workers/engine"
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
	runtime.LockOSThread()
	e := new(Engine)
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
		StateFormat:   "llama.cpp/ggml-" + ggmlSeries + "x/unified/flash",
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
	gpus, err := c.chooseGPUs(listGPUs())
	if err != nil {
		return err
	}
	memory, err := newBudget(c, file, gpus)
	if err != nil {
		return err
	}
	arch := file.Architecture()
	if arch.MaximumContextLength == 0 || arch.BlockCount == 0 {
		return fmt.Errorf("%s states no context length or no layers; convert it again", c.Model)
	}
	if c.GPUSplitMode == "tensor" && arch.AttentionHeadCountKV == 1 {
		return fmt.Errorf("%s has one KV head, which llama.cpp cannot split by tensor; use --gpu-split-mode layer", c.Model)
	}
	facts := modelFacts{layers: memory.layers, context: int(min(arch.MaximumContextLength, maxContext)), hasExperts: memory.expertBytes > 0}
	s := place(c, facts, len(gpus) > 0, memory.gpusHold)

	if err := e.loadModel(c, file.Shards[0], gpus, s); err != nil {
		return err
	}
	e.vocabulary = newVocabulary(e.model)
	e.window = int(llama.ModelNSWA(e.model))
	e.info = engine.Info{Name: "llamacpp", OnGPU: s.gpuLayers > 0, WholeState: e.recurrent() || e.window > 0}
	for _, gpu := range gpus {
		if e.info.OnGPU {
			e.info.GPUs = append(e.info.GPUs, gpu.busID())
		}
	}
	e.converter = newConverter(arch, e.window > 0, e.recurrent())
	c.KVType, e.info.KVTypeReason = e.settleKVType(ctx, c, min(s.cells, facts.context))
	if err := ctx.Err(); err != nil {
		return err
	}

	s = grow(s, c, facts, len(gpus) > 0, memory.gpusHold, memory.hostHolds(c.HostShare))
	// The estimate can be wrong, and another process can take memory meanwhile.
	for err = e.createContext(c, s); err != nil; err = e.createContext(c, s) {
		if !errors.Is(err, errNoContext) {
			return err
		}
		if c.Context > 0 || s.cells <= leastCells {
			return fmt.Errorf("%w; lower the context, slots or batch, or change the KV type", err)
		}
		s.cells = max(leastCells, s.cells*3/4)
	}
	// Only the CPU's f16 kernel has tiles, and recurrent layers would run padding as a batch of its own.
	if e.padShortChunks = s.gpuLayers < facts.layers && c.KVType == kvF16 && !e.recurrent(); e.padShortChunks {
		e.info.LeastChunk = tileTokens
	}
	// From four tokens on, the CPU rotates KV with another kernel, and a seed would no longer fix a lone answer.
	if s.gpuLayers == 0 && nativeFormat(c.KVType).Rotated {
		e.info.MostDrafts = 2
	}
	e.info.Placement = describePlacement(c, gpus, s, facts)
	e.info.Capacity.ContextTokens = int32(min(s.cells, facts.context))
	if err := e.warmUp(ctx, nativeFormat(c.KVType)); err != nil {
		return err
	}
	e.info.Fingerprint = e.fingerprint(identity, nativeFormat(c.KVType))
	return nil
}

func (e *Engine) recurrent() bool {
	return llama.ModelIsRecurrent(e.model) || llama.ModelIsHybrid(e.model)
}

func (e *Engine) loadModel(c Config, path string, gpus []GPU, s shape) error {
	params := llama.ModelDefaultParams()
	params.NGpuLayers = int32(s.gpuLayers)
	params.SplitMode = splitModes[c.GPUSplitMode]

	// The model keeps these pointers. Each list ends with a zero entry.
	devices := make([]llama.GGMLBackendDevice, len(gpus)+1)
	for i, gpu := range gpus {
		devices[i] = gpu.device
	}
	e.pinned.Pin(&devices[0])
	params.Devices = uintptr(unsafe.Pointer(&devices[0]))
	if len(c.TensorSplit) > 0 {
		shares := make([]float32, llama.MaxDevices())
		copy(shares, c.TensorSplit)
		e.pinned.Pin(&shares[0])
		params.TensorSplit = &shares[0]
	}
	if s.expertsOnCPU {
		pattern := []byte(expertTensors.String() + "\x00")
		overrides := []llama.TensorBuftOverride{{Pattern: &pattern[0], Type: native.cpuBufferType()}, {}}
		e.pinned.Pin(&pattern[0])
		e.pinned.Pin(&overrides[0])
		params.TensorBuftOverrides = uintptr(unsafe.Pointer(&overrides[0]))
	}

	var err error
	if e.model, err = llama.ModelLoadFromFile(path, params); err != nil {
		return fmt.Errorf("llama.cpp cannot load %s%s; check the file, or if memory ran out, lower --gpu-layers", path, engineLog.take())
	}
	if llama.ModelHasEncoder(e.model) || llama.ModelIsDiffusion(e.model) || llama.GetVocabType(llama.ModelGetVocab(e.model)) == llama.VocabTypeNone {
		return notGenerative(path)
	}
	return nil
}

func notGenerative(path string) error {
	return fmt.Errorf("%s is not a decoder-only text model, the only kind that Baton serves", path)
}

var errNoContext = errors.New("llama.cpp cannot make a context")

func (e *Engine) createContext(c Config, s shape) error {
	params := llama.ContextDefaultParams()
	params.NBatch = uint32(max(s.batch, s.slots+1))
	params.NUbatch = params.NBatch
	// Room for padding; and llama.cpp would cut the batch down to the context.
	params.NCtx = max(uint32(s.cells+tileTokens), params.NBatch)
	params.NSeqMax = uint32(s.slots + 1)
	params.NThreads, params.NThreadsBatch = int32(c.Threads), int32(c.Threads)
	params.FlashAttentionType = llama.FlashAttentionTypeEnabled
	params.TypeK, params.TypeV = kvTypes[c.KVType], kvTypes[c.KVType]
	params.KVUnified, params.SwaFull, params.NoPerf = 1, 0, 1

	var err error
	if e.context, err = llama.InitFromModel(e.model, params); err != nil {
		return fmt.Errorf("%w of %d tokens in %s%s", errNoContext, s.cells, c.KVType, engineLog.take())
	}
	if e.memory, _ = llama.GetMemory(e.context); e.memory == 0 {
		_ = llama.Free(e.context)
		e.context = 0
		return notGenerative(c.Model)
	}
	e.batchRoom, e.abort = int(params.NBatch), newAbortFlag(e.context, &e.pinned)
	e.batch = llama.BatchInit(int32(e.batchRoom), 0, 1)
	e.scratch, e.lengths = llama.SeqId(s.slots), make([]int, s.slots)
	e.info.Capacity = &batonv1.Capacity{
		ContextTokens: int32(s.cells),
		KvTokens:      int32(s.cells),
		Slots:         int32(s.slots),
		BatchTokens:   int32(s.batch),
	}
	return nil
}

func (e *Engine) freeContext() {
	if e.context != 0 {
		_ = llama.BatchFree(e.batch)
		_ = llama.Free(e.context)
	}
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
		names[i] = fmt.Sprintf("%s (%s)", gpu.Name, gpu.Description)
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
	e.freeContext()
	if e.model != 0 {
		_ = llama.ModelFree(e.model)
	}
	e.pinned.Unpin()
	runtime.UnlockOSThread()
}
