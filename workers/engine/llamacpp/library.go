// Package llamacpp runs GGUF models in this process through llama.cpp.
//
// llama.cpp ends the process on many bad arguments, so each is checked here first.
package llamacpp

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"strings"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/hybridgroup/yzma/pkg/llama"
	"golang.org/x/sys/unix"

	"github.com/baton/baton/services/llamalib"
)

// ggmlSeries is the ggml version of the builds whose structs yzma lays out.
const ggmlSeries = "0.12."

// native holds the C functions that yzma lacks, or wraps in a way that does not do here.
var native struct {
	version           func() string
	deviceType        func(llama.GGMLBackendDevice) llama.GGMLBackendDeviceType
	deviceDescription func(llama.GGMLBackendDevice) string
	deviceProperties  func(llama.GGMLBackendDevice, *deviceProperties)
	// yzma's form cannot pass a NUL byte, and tokenizes twice.
	tokenize func(vocab llama.Vocab, text *byte, length int32, tokens *int32, room int32, addSpecial, parseSpecial bool) int32
	// yzma's form always returns 0.
	cpuBufferType func() llama.GGMLBackendBufferType
	onAssertion   func(callback uintptr) uintptr
	// yzma's form takes only a callback in Go.
	setAbortCallback func(context llama.Context, callback uintptr, data unsafe.Pointer)
	strlen           uintptr
}

// deviceProperties is ggml_backend_dev_props, with room to spare for its capabilities.
type deviceProperties struct {
	_, _  uintptr // name, description
	_, _  uintptr // free and total memory
	_     int32   // type
	busID *byte
	_     [32]byte
}

var library struct {
	sync.Mutex
	dir string
}

// load opens the library, once for the process.
func load(dir string) error {
	library.Lock()
	defer library.Unlock()
	if library.dir == dir {
		return nil
	}
	if library.dir != "" {
		return fmt.Errorf("this process already uses the llama.cpp in %s", library.dir)
	}
	// Otherwise ggml attaches a debugger before it dies.
	if err := os.Setenv("GGML_NO_BACKTRACE", "1"); err != nil {
		return err
	}
	if err := bind(dir); err != nil {
		return fmt.Errorf("cannot use the llama.cpp in %s: %w; Baton needs build b%s, which `baton engine install` gets",
			dir, err, llamalib.Build)
	}
	llama.LogSet(purego.NewCallback(engineLog.record))
	native.onAssertion(purego.NewCallback(exitOnAssertion))
	llama.Init()
	if llama.GGMLBackendDeviceByType(llama.GGMLBackendDeviceTypeCPU) == 0 {
		return fmt.Errorf("the llama.cpp in %s has no CPU backend that loads here%s; check `ldd` on %s",
			dir, engineLog.take(), filepath.Join(dir, "libggml-cpu*"))
	}
	library.dir = dir
	return nil
}

func bind(dir string) error {
	base, err := purego.Dlopen(llamalib.File(dir, "ggml-base"), purego.RTLD_LAZY)
	if err != nil {
		return err
	}
	if _, err := purego.Dlsym(base, "ggml_version"); err != nil {
		return fmt.Errorf("it is too old to tell its version: %w", err)
	}
	purego.RegisterLibFunc(&native.version, base, "ggml_version")
	if version := native.version(); !strings.HasPrefix(version, ggmlSeries) {
		return fmt.Errorf("its ggml version is %s, not %sx", version, ggmlSeries)
	}
	// libffi stores Go pointers from C, which a collection under way would miss and free.
	limit, percent := debug.SetMemoryLimit(math.MaxInt64), debug.SetGCPercent(-1)
	err = llama.Load(dir)
	debug.SetGCPercent(percent)
	debug.SetMemoryLimit(limit)
	if err != nil {
		return err
	}
	main, err := purego.Dlopen(llamalib.File(dir, "llama"), purego.RTLD_LAZY)
	if err != nil {
		return err
	}
	purego.RegisterLibFunc(&native.deviceType, base, "ggml_backend_dev_type")
	purego.RegisterLibFunc(&native.deviceDescription, base, "ggml_backend_dev_description")
	purego.RegisterLibFunc(&native.deviceProperties, base, "ggml_backend_dev_get_props")
	purego.RegisterLibFunc(&native.cpuBufferType, base, "ggml_backend_cpu_buffer_type")
	purego.RegisterLibFunc(&native.onAssertion, base, "ggml_set_abort_callback")
	purego.RegisterLibFunc(&native.tokenize, main, "llama_tokenize")
	purego.RegisterLibFunc(&native.setAbortCallback, main, "llama_set_abort_callback")
	native.strlen, err = purego.Dlsym(purego.RTLD_DEFAULT, "strlen")
	return err
}

// Build is what a library can do on this machine.
type Build struct {
	GGMLVersion string   `json:"ggml_version"`
	CPUFeatures []string `json:"cpu_features"`
	GPUs        []GPU    `json:"gpus"`
}

// GPU is a device. Its place in Build.GPUs is the number that settings use.
type GPU struct {
	Name        string `json:"name"`
	Description string `json:"description"`
	device      llama.GGMLBackendDevice
}

// busID is empty for a device that is not on PCI.
func (g GPU) busID() string {
	properties := new(deviceProperties)
	native.deviceProperties(g.device, properties)
	return unix.BytePtrToString(properties.busID)
}

var featurePattern = regexp.MustCompile(`(\w+) = 1\b`)

// Inspect loads the library in dir and describes it.
func Inspect(dir string) (Build, error) {
	if err := load(dir); err != nil {
		return Build{}, err
	}
	build := Build{GGMLVersion: native.version(), GPUs: listGPUs()}
	for _, feature := range featurePattern.FindAllStringSubmatch(llama.PrintSystemInfo(), -1) {
		build.CPUFeatures = append(build.CPUFeatures, feature[1])
	}
	return build, nil
}

// listGPUs counts integrated GPUs only where there is no other.
func listGPUs() (gpus []GPU) {
	for _, kind := range []llama.GGMLBackendDeviceType{llama.GGMLBackendDeviceTypeGPU, llama.GGMLBackendDeviceTypeIGPU} {
		for i := range llama.GGMLBackendDeviceCount() {
			if device := llama.GGMLBackendDeviceGet(i); native.deviceType(device) == kind {
				gpus = append(gpus, GPU{llama.GGMLBackendDeviceName(device), native.deviceDescription(device), device})
			}
		}
		if len(gpus) > 0 {
			break
		}
	}
	return gpus
}
