package llamacpp

import (
	"errors"
	"fmt"
	"strings"
	"unsafe"

	"github.com/hybridgroup/yzma/pkg/llama"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// allocationError is a failure that a smaller shape may mend. llama.cpp does not say whether memory ran out; dryRun tells.
type allocationError struct{ what, logged string }

func (e *allocationError) Error() string { return "llama.cpp cannot allocate " + e.what + e.logged }

// loadModel replaces the model. With dry set it reads the file but allocates no weights.
func (e *Engine) loadModel(c Config, gpus []GPU, s shape, dry bool) error {
	e.freeModel()
	params := llama.ModelDefaultParams()
	params.NGpuLayers = int32(s.gpuLayers)
	params.SplitMode = splitModes[c.GPUSplitMode]
	if dry {
		params.NoAlloc, params.LoadMode = 1, llama.LoadModeNone
	}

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
		overrides := []llama.TensorBuftOverride{{Pattern: &pattern[0], Type: llama.GGMLBackendCpuBufferType()}, {}}
		e.pinned.Pin(&pattern[0])
		e.pinned.Pin(&overrides[0])
		params.TensorBuftOverrides = uintptr(unsafe.Pointer(&overrides[0]))
	}

	var err error
	e.model, err = llama.ModelLoadFromFile(c.Model, params)
	if err != nil && dry {
		return unreadable(c.Model, engineLog.take())
	}
	if err != nil {
		return &allocationError{"the weights of " + c.Model, engineLog.take()}
	}
	if llama.ModelHasEncoder(e.model) || llama.ModelIsDiffusion(e.model) || llama.GetVocabType(llama.ModelGetVocab(e.model)) == llama.VocabTypeNone {
		return notGenerative(c.Model)
	}
	return nil
}

// unreadable explains a model that does not load even without its weights. Only llama.cpp's log tells why.
func unreadable(path, logged string) error {
	if strings.Contains(logged, "unknown model architecture") {
		return fmt.Errorf("%s has %w, which is %s%s; a newer 1.x may know it, through --llama-lib or --llama-source", path, errArchitecture, llama.Version(), logged)
	}
	return fmt.Errorf("llama.cpp cannot load %s%s; check the file", path, logged)
}

var errArchitecture = errors.New("an architecture unknown to this llama.cpp")

// unknownArchitecture says so if the model has one, since its metadata may then be laid out in any way. Otherwise it returns flaw.
func unknownArchitecture(c Config, flaw error) error {
	if err := dryRun(c, nil, smallestShape); errors.Is(err, errArchitecture) {
		return err
	}
	return flaw
}

var smallestShape = shape{cells: tileTokens, slots: 1, batch: tileTokens}

func notGenerative(path string) error {
	return fmt.Errorf("%s is not a decoder-only text model, the only kind that Baton serves", path)
}

// dryRun loads the model and makes a context without allocating either. If it fails, no smaller shape will help.
func dryRun(c Config, gpus []GPU, s shape) error {
	e := new(Engine)
	defer e.free()
	if err := e.loadModel(c, gpus, s, true); err != nil {
		return err
	}
	err := e.createContext(contextParams(c, s), s)
	if failure, ok := errors.AsType[*allocationError](err); ok {
		return fmt.Errorf("llama.cpp cannot make a context for %s in %s with these settings%s; change the KV type or the GPU split mode",
			c.Model, s.kvType(), failure.logged)
	}
	return err
}

func contextParams(c Config, s shape) llama.ContextParams {
	params := llama.ContextDefaultParams()
	params.NBatch = uint32(s.batchRoom())
	params.NUbatch = params.NBatch
	params.NOutputsMax = uint32(s.outputs(c.Prefill))
	// Room for padding; and llama.cpp would cut the batch down to the context.
	params.NCtx = max(uint32(s.cells+tileTokens), params.NBatch)
	params.NSeqMax = uint32(s.slots + 1)
	params.NThreads, params.NThreadsBatch = int32(c.Threads), int32(c.Threads)
	// Auto turns flash attention off where a GPU has no kernel for it, and lays KV out in the same way.
	params.FlashAttentionType = llama.FlashAttentionTypeAuto
	params.TypeK, params.TypeV = kvTypes[s.kvType()], kvTypes[s.kvType()]
	params.KVUnified, params.SwaFull, params.NoPerf = 1, 0, 1
	return params
}

func (e *Engine) createContext(params llama.ContextParams, s shape) error {
	var err error
	e.context, err = llama.InitFromModel(e.model, params)
	if err != nil {
		return &allocationError{fmt.Sprintf("a context of %d tokens in %s", s.cells, s.kvType()), engineLog.take()}
	}
	e.batchRoom, e.outputRoom = int(params.NBatch), int(params.NOutputsMax)
	e.batch = llama.BatchInit(int32(e.batchRoom), 0, 1)
	e.memory, _ = llama.GetMemory(e.context)
	if e.memory == 0 {
		return notGenerative("the model")
	}
	e.abort = newAbortFlag(e.context, &e.pinned)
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
		e.context = 0
	}
}

func (e *Engine) freeModel() {
	e.freeContext()
	if e.model != 0 {
		_ = llama.ModelFree(e.model)
		e.model = 0
	}
}

func (e *Engine) free() {
	e.freeModel()
	e.pinned.Unpin()
}

// attentionSupport is what the backend can do with this model's heads.
type attentionSupport struct {
	flash bool
	// perSequence is set if a step's streams attend only over their own cells, and not over the whole cache.
	perSequence bool
}

// probeAttention makes a small context, and reads what llama.cpp turned off in it. Only its warnings tell.
func (e *Engine) probeAttention(c Config) (attentionSupport, error) {
	engineLog.takeWarnings()
	err := e.createContext(contextParams(c, smallestShape), smallestShape)
	e.freeContext()
	return readAttentionSupport(engineLog.takeWarnings()), err
}

func readAttentionSupport(warnings string) attentionSupport {
	flash := !strings.Contains(warnings, "Flash Attention not supported") && !strings.Contains(warnings, "flash_attn is not compatible")
	return attentionSupport{flash: flash, perSequence: flash && !strings.Contains(warnings, "K/V rows not supported")}
}
