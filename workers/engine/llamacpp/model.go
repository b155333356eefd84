package llamacpp

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"unsafe"

	parser "github.com/gpustack/gguf-parser-go"
	"github.com/hybridgroup/yzma/pkg/llama"
)

// allocationError says that llama.cpp failed to load weights or to create a context, so a smaller allocation may succeed.
// llama.cpp does not report whether memory was the cause; dryRun finds that out.
type allocationError struct {
	what string
	// logged is llama.cpp's own account, from engineLog.take.
	logged string
}

func (e *allocationError) Error() string { return "llama.cpp cannot allocate " + e.what + e.logged }

var errUnknownArchitecture = errors.New("an architecture unknown to this llama.cpp")

func notGenerative(path string) error {
	return fmt.Errorf("%s is not a decoder-only text model, the only kind that Baton serves", path)
}

// model is a model's weights, loaded onto their devices. Several contexts can share it.
type model struct {
	handle llama.Model
	// pinned holds the Go memory to which llama.cpp keeps pointers for as long as the model is loaded.
	pinned runtime.Pinner

	// inspect sets the following fields.
	vocabulary *vocabulary
	traits     modelTraits
	attention  attentionSupport
	converter  converter
}

// loadModel loads c's model onto the devices as a says. With dry set, it reads the file but allocates no weights.
func loadModel(c Config, gpus []GPU, a allocation, dry bool) (*model, error) {
	m := new(model)
	params := modelParams(c, gpus, a, &m.pinned)
	if dry {
		params.NoAlloc = 1
		params.LoadMode = llama.LoadModeNone
	}
	var err error
	m.handle, err = llama.ModelLoadFromFile(c.Model, params)
	if err != nil {
		m.free()
		if dry {
			return nil, unreadable(c.Model, engineLog.take())
		}
		return nil, &allocationError{"the weights of " + c.Model, engineLog.take()}
	}
	if !m.isGenerative() {
		m.free()
		return nil, notGenerative(c.Model)
	}
	return m, nil
}

// modelParams returns llama.cpp's parameters for loading a model, and pins the memory that they point to.
func modelParams(c Config, gpus []GPU, a allocation, pinned *runtime.Pinner) llama.ModelParams {
	params := llama.ModelDefaultParams()
	params.NGpuLayers = int32(a.gpuLayers)
	params.SplitMode = splitModes[c.GPUSplitMode]

	// The lists of devices and of overrides each end with a zero entry.
	devices := make([]llama.GGMLBackendDevice, len(gpus)+1)
	for i, gpu := range gpus {
		devices[i] = gpu.device
	}
	pinned.Pin(&devices[0])
	params.Devices = uintptr(unsafe.Pointer(&devices[0]))
	if len(c.TensorSplit) > 0 {
		shares := make([]float32, llama.MaxDevices())
		copy(shares, c.TensorSplit)
		pinned.Pin(&shares[0])
		params.TensorSplit = &shares[0]
	}
	if a.expertsOnCPU {
		pattern := []byte(expertTensors.String() + "\x00")
		overrides := []llama.TensorBuftOverride{{Pattern: &pattern[0], Type: llama.GGMLBackendCpuBufferType()}, {}}
		pinned.Pin(&pattern[0])
		pinned.Pin(&overrides[0])
		params.TensorBuftOverrides = uintptr(unsafe.Pointer(&overrides[0]))
	}
	return params
}

// unreadable returns the error for a model that does not load even in a dry run. llama.cpp has no error codes, so the
// cause can only be read from its log.
func unreadable(path, logged string) error {
	if strings.Contains(logged, "unknown model architecture") {
		return fmt.Errorf("%s has %w, which is %s%s; a newer 1.x may know it, through --llama-lib or --llama-source",
			path, errUnknownArchitecture, llama.Version(), logged)
	}
	return fmt.Errorf("llama.cpp cannot load %s%s; check the file", path, logged)
}

// dryRun loads the model and creates a context without allocating memory for either. If that fails, the cause is not a
// lack of memory, and no smaller allocation will help.
func dryRun(c Config, gpus []GPU, a allocation) error {
	m, err := loadModel(c, gpus, a, true)
	if err != nil {
		return err
	}
	defer m.free()
	e, err := newEngine(m, contextParams(c, a), a)
	if failure, ok := errors.AsType[*allocationError](err); ok {
		return fmt.Errorf("llama.cpp cannot make a context for %s in %s with these settings%s; change the KV type or the GPU split mode",
			c.Model, a.kvType(), failure.logged)
	}
	if err != nil {
		return err
	}
	e.freeContext()
	return nil
}

// free unloads the model. Its contexts must have been freed. A second call does nothing.
func (m *model) free() {
	if m.handle != 0 {
		_ = llama.ModelFree(m.handle)
		m.handle = 0
	}
	m.pinned.Unpin()
}

// isGenerative reports whether the model is a decoder-only text model.
func (m *model) isGenerative() bool {
	if llama.ModelHasEncoder(m.handle) || llama.ModelIsDiffusion(m.handle) {
		return false
	}
	return llama.GetVocabType(llama.ModelGetVocab(m.handle)) != llama.VocabTypeNone
}

// inspect reads the model's vocabulary and traits, and finds out which attention kernels the backend has for the model.
func (m *model) inspect(c Config, arch parser.GGUFArchitecture) error {
	m.vocabulary = newVocabulary(m.handle)
	rope := llama.ModelRopeType(m.handle)
	m.traits = modelTraits{
		window:        int(llama.ModelNSWA(m.handle)),
		recurrent:     llama.ModelIsRecurrent(m.handle) || llama.ModelIsHybrid(m.handle),
		noRanges:      slices.Contains(noRangeArchitectures, arch.Architecture),
		multiAxisRoPE: rope == llama.RoPETypeMROPE || rope == llama.RoPETypeIMROPE,
	}
	m.converter = newConverter(arch, m.traits)

	// llama.cpp reports missing kernels only in warnings that it logs while it creates a context, so create a small one.
	engineLog.takeWarnings()
	a := smallestAllocation
	a.snapshots = draftSnapshots
	probe, err := newEngine(m, contextParams(c, a), a)
	if err != nil {
		return err
	}
	m.traits.snapshots = llama.NRsSeq(probe.context) > 0
	probe.freeContext()
	m.attention = readAttentionSupport(engineLog.takeWarnings())
	return nil
}

// modelTraits are the features of an architecture that change the layout of a sequence's state.
type modelTraits struct {
	// window is the length of the sliding window that some layers have, or 0. Their cache follows that of the other layers.
	window int
	// recurrent is set if some layers are recurrent. Their state follows the caches, and is the same in every KV type.
	recurrent bool
	// multiAxisRoPE is set for M-RoPE, with which each cell has more coordinates than its position.
	multiAxisRoPE bool
	// noRanges is set if llama.cpp cannot copy a range of a sequence.
	noRanges bool
	// snapshots is set if llama.cpp can keep earlier copies of the recurrent state, and go back to them.
	snapshots bool
}

// noRangeArchitectures have caches that abort the process when they are asked to copy a range, so warm-up cannot try that.
var noRangeArchitectures = []string{"deepseek4", "deepseek41", "glm5-next", "qwen4exp", "kimi-k31"}

// attentionSupport says which attention kernels the backend has for a model's heads.
type attentionSupport struct {
	flash bool
	// perSequence is set if each sequence of a step attends only over its own cells, and not over the whole cache.
	perSequence bool
}

func readAttentionSupport(warnings string) attentionSupport {
	flash := !strings.Contains(warnings, "Flash Attention not supported") && !strings.Contains(warnings, "flash_attn is not compatible")
	return attentionSupport{flash: flash, perSequence: flash && !strings.Contains(warnings, "K/V rows not supported")}
}
