package llamacpp

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/hybridgroup/yzma/pkg/llama"

	"github.com/baton/baton/services/models/llamalib"
)

// native holds the C functions that the yzma bindings lack, or wrap in a way that is unsuitable here.
var native struct {
	ggmlVersion      func() string
	deviceProperties func(llama.GGMLBackendDevice, *deviceProperties)
	backendFunction  func(backend llama.GGMLBackendReg, name string) uintptr
	// yzma's wrapper tokenizes every text twice.
	tokenize    func(vocab llama.Vocab, text *byte, length int32, tokens *int32, room int32, addSpecial, parseSpecial bool) int32
	onAssertion func(callback uintptr) uintptr
	// yzma's wrapper accepts only a callback in Go; see abortFlag.
	setAbortCallback func(context llama.Context, callback uintptr, data unsafe.Pointer)
	strlen           uintptr
	tensorName       func(tensor uintptr) string
}

// library records the directory that llama.cpp was loaded from. A process can load only one build.
var library struct {
	sync.Mutex
	dir string
}

// load loads llama.cpp from dir, unless this process already has.
func load(dir string) error {
	library.Lock()
	defer library.Unlock()
	if library.dir == dir {
		return nil
	}
	if library.dir != "" {
		return fmt.Errorf("this process already uses the llama.cpp in %s", library.dir)
	}
	// Without this, ggml attaches a debugger to print a backtrace before it aborts.
	if err := os.Setenv("GGML_NO_BACKTRACE", "1"); err != nil {
		return err
	}
	if err := bind(dir); err != nil {
		return fmt.Errorf("cannot use the llama.cpp in %s: %w; without --llama-lib, Baton installs version %s", dir, err, llamalib.Version)
	}
	llama.LogSet(purego.NewCallback(engineLog.record))
	native.onAssertion(purego.NewCallback(exitOnAssertion))
	if err := llama.Init(); err != nil {
		return fmt.Errorf("start the llama.cpp in %s: %w", dir, err)
	}
	if llama.GGMLBackendDeviceByType(llama.GGMLBackendDeviceTypeCPU) == 0 {
		reasons := append(backendErrors(dir), "it needs a libggml-cpu that suits this CPU")
		return fmt.Errorf("the llama.cpp in %s has no CPU backend that loads here: %s", dir, strings.Join(reasons[:min(2, len(reasons))], "; "))
	}
	library.dir = dir
	return nil
}

// bind checks the library's ABI and looks up its functions.
func bind(dir string) error {
	if err := checkABI(llamalib.File(dir, "llama")); err != nil {
		return err
	}
	if err := llama.Load(dir); err != nil {
		return err
	}
	// A lookup in libllama also searches the ggml libraries that it depends on.
	main, err := purego.Dlopen(llamalib.File(dir, "llama"), purego.RTLD_LAZY)
	if err != nil {
		return err
	}
	native.strlen, err = purego.Dlsym(purego.RTLD_DEFAULT, "strlen")
	return errors.Join(err,
		bindFunction(&native.ggmlVersion, main, "ggml_version"),
		bindFunction(&native.deviceProperties, main, "ggml_backend_dev_get_props"),
		bindFunction(&native.backendFunction, main, "ggml_backend_reg_get_proc_address"),
		bindFunction(&native.onAssertion, main, "ggml_set_abort_callback"),
		bindFunction(&native.tensorName, main, "ggml_get_name"),
		bindFunction(&native.tokenize, main, "llama_tokenize"),
		bindFunction(&native.setAbortCallback, main, "llama_set_abort_callback"),
	)
}

// bindFunction points a Go function at a C function. It returns an error where purego.RegisterLibFunc would panic.
func bindFunction[Function any](function *Function, handle uintptr, name string) error {
	address, err := purego.Dlsym(handle, name)
	if err == nil {
		purego.RegisterFunc(function, address)
	}
	return err
}

// backendErrors says why the backends in dir do not load, which ggml itself does not log.
func backendErrors(dir string) (reasons []string) {
	for _, err := range llama.GGMLBackendLoadErrors(dir) {
		reasons = append(reasons, err.Error())
	}
	return reasons
}

// Build describes a build of llama.cpp, and the devices that it finds on this machine.
type Build struct {
	Version     string   `json:"version"`
	GGMLVersion string   `json:"ggml_version"`
	CPUFeatures []string `json:"cpu_features"`
	GPUs        []GPU    `json:"gpus"`
	// BackendErrors say why backends did not load. They are collected only if no GPU was found.
	BackendErrors []string `json:"backend_errors,omitempty"`
}

var featurePattern = regexp.MustCompile(`(\w+) = 1\b`)

// Inspect loads the library in dir and describes it.
func Inspect(dir string) (Build, error) {
	if err := load(dir); err != nil {
		return Build{}, err
	}
	build := Build{Version: llama.Version(), GGMLVersion: native.ggmlVersion(), GPUs: distinctGPUs(allGPUs())}
	for _, feature := range featurePattern.FindAllStringSubmatch(llama.PrintSystemInfo(), -1) {
		build.CPUFeatures = append(build.CPUFeatures, feature[1])
	}
	if len(build.GPUs) == 0 {
		build.BackendErrors = backendErrors(dir)
	}
	return build, nil
}

// stateFormat names the layout of exported KV for the fingerprint. llama.cpp has no API for that layout's version, and a
// minor release may change it, so the name has the major and minor version.
func stateFormat() string {
	numbers := strings.SplitN(llama.Version(), ".", 3)
	return "llama.cpp/" + strings.Join(numbers[:min(2, len(numbers))], ".") + "/unified"
}
