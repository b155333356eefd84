package llamacpp

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unsafe"

	"github.com/hybridgroup/yzma/pkg/llama"
	"github.com/jupiterrider/ffi"
	"golang.org/x/sys/unix"

	"github.com/baton/baton/services/models/llamalib"
)

// checkABI returns an error unless the library at path is llama.cpp 1.x, and lays out its parameter structs as yzma's Go
// bindings do. The structs are passed by value, so a field that has moved would corrupt memory without any error.
func checkABI(path string) error {
	lib, err := ffi.Load(path)
	if err != nil {
		return err
	}
	versionFunction, err := lib.Prep("llama_version", &ffi.TypePointer)
	if err != nil {
		return llamalib.ErrOutdated
	}
	var text *byte
	versionFunction.Call(unsafe.Pointer(&text))
	version := unix.BytePtrToString(text)
	major, _, _ := strings.Cut(version, ".")
	switch major {
	case "1":
	case "0":
		return llamalib.ErrOutdated
	default:
		return fmt.Errorf("it is version %.20s, and this Baton knows only 1.x", version)
	}

	if err := checkStruct(lib, "llama_model_default_params", plausibleModelParams); err != nil {
		return fmt.Errorf("it is version %.20s, but its llama_model_params %w", version, err)
	}
	if err := checkStruct(lib, "llama_context_default_params", plausibleContextParams); err != nil {
		return fmt.Errorf("it is version %.20s, but its llama_context_params %w", version, err)
	}
	return nil
}

// checkStruct calls a C function that returns default parameters, and has it write them into an oversized buffer of canary
// bytes. The canaries that remain give the struct's size, and the default values show whether its fields are in place.
func checkStruct[Params any](lib ffi.Lib, function string, plausible func(*Params) bool) error {
	const (
		words     = 256
		wordBytes = 8
		canary    = 0xa5
	)
	call, err := lib.Prep(function, new(ffi.NewType(slices.Repeat([]*ffi.Type{&ffi.TypeUint64}, words)...)))
	if err != nil {
		return fmt.Errorf("cannot be read: %w", err)
	}
	buffer := bytes.Repeat([]byte{canary}, words*wordBytes)
	call.Call(unsafe.Pointer(&buffer[0]))

	written := len(buffer)
	for written > 0 && buffer[written-1] == canary {
		written--
	}
	params := (*Params)(unsafe.Pointer(&buffer[0]))
	size := (written + wordBytes - 1) / wordBytes * wordBytes
	want := int(unsafe.Sizeof(*params))
	switch {
	case size != want:
		return fmt.Errorf("has %d bytes, not %d", size, want)
	case !plausible(params):
		return errOtherFields
	}
	return nil
}

var errOtherFields = errors.New("has other fields than in " + llamalib.Version)

// plausibleModelParams and plausibleContextParams check only defaults that mean "unset" or that the field's type dictates,
// so a release that merely changes a default size or policy still passes.
func plausibleModelParams(p *llama.ModelParams) bool {
	unset := p.Devices|p.TensorBuftOverrides|p.ProgressCallback|p.ProgressCallbackUserData|p.KvOverrides == 0 && p.TensorSplit == nil
	return unset && p.NGpuLayers == -1 && p.SplitMode == llama.SplitModeLayer && p.MainGpu == 0 &&
		p.VocabOnly|p.CheckTensors|p.NoAlloc == 0 && max(p.UseExtraBufts, p.NoHost, p.LoadMTP) <= 1
}

func plausibleContextParams(p *llama.ContextParams) bool {
	unset := p.CbEval|p.CbEvalUserData|p.AbortCallback|p.AbortCallbackData|p.Samplers == 0 && p.NSamplers == 0 && p.CtxOther == 0
	unspecified := p.RopeScalingType == -1 && p.PoolingType == -1 && p.AttentionType == -1 &&
		p.FlashAttentionType == llama.FlashAttentionTypeAuto && p.RopeFreqBase == 0 && p.RopeFreqScale == 0 && p.YarnExtFactor == -1
	sizes := p.NUbatch > 0 && p.NBatch >= p.NUbatch && p.NSeqMax == 1 && p.NThreads > 0 && p.NThreadsBatch > 0
	flags := p.Embeddings == 0 && p.Offload_kqv == 1 && max(p.NoPerf, p.OpOffload, p.SwaFull, p.KVUnified) <= 1
	return unset && unspecified && sizes && flags && p.TypeK == llama.GGMLTypeF16 && p.TypeV == llama.GGMLTypeF16
}
