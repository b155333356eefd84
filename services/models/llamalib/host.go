package llamalib

import (
	"context"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/cpu"
)

const nvidia, amd, intel = "NVIDIA", "AMD", "Intel"

// Host describes the machine that a build must suit.
type Host struct {
	OS, Arch    string
	CPUFeatures []string // in llama.cpp's spelling
	// CPUKind is a digest of the CPU's instruction set extensions. CPUs that cannot run each other's native builds differ in it.
	CPUKind   string
	GPUVendor string // empty without a GPU
}

// ThisHost inspects the machine that the process runs on.
func ThisHost() Host {
	host := Host{OS: runtime.GOOS, Arch: runtime.GOARCH, GPUVendor: gpuVendor(os.DirFS("/"))}
	if cpu.X86.HasAVX2 {
		host.CPUFeatures = append(host.CPUFeatures, "AVX2")
	}
	if cpu.X86.HasAVX512F {
		host.CPUFeatures = append(host.CPUFeatures, "AVX512")
	}
	if cpu.ARM64.HasASIMDDP {
		host.CPUFeatures = append(host.CPUFeatures, "DOTPROD")
	}
	x86, arm := &cpu.X86, &cpu.ARM64
	extensions := fmt.Sprint(host.OS, host.Arch, host.CPUFeatures, x86.HasAVX, x86.HasAVXVNNI, x86.HasAVX512VNNI, x86.HasAVX512VBMI,
		x86.HasAVX512BF16, x86.HasAMXInt8, arm.HasI8MM, arm.HasSVE, arm.HasSVE2)
	host.CPUKind = fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(extensions)))
	return host
}

// gpuVendor returns the maker of the machine's GPU, or "". With several, it prefers a maker of discrete cards,
// since an integrated GPU often sits beside a discrete one.
func gpuVendor(root fs.FS) string {
	// The second pattern is where WSL keeps NVIDIA's driver.
	for _, pattern := range []string{"dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*"} {
		if found, _ := fs.Glob(root, pattern); len(found) > 0 {
			return nvidia
		}
	}
	var ids []string
	nodes, _ := fs.Glob(root, "dev/dri/renderD*")
	for _, node := range nodes {
		id, _ := fs.ReadFile(root, "sys/class/drm/"+strings.TrimPrefix(node, "dev/dri/")+"/device/vendor")
		ids = append(ids, strings.TrimSpace(string(id)))
	}
	for _, vendor := range []struct{ id, name string }{{"0x10de", nvidia}, {"0x1002", amd}, {"0x8086", intel}} {
		if slices.Contains(ids, vendor.id) {
			return vendor.name
		}
	}
	return ""
}

// backends lists the backends that the host may be able to use, best first.
func (h Host) backends() []Backend {
	switch {
	case h.OS == "darwin" && h.Arch == "arm64":
		return []Backend{Metal}
	case h.GPUVendor == nvidia:
		return []Backend{CUDA, Vulkan, CPU}
	case h.GPUVendor == amd:
		return []Backend{ROCm, Vulkan, CPU}
	case h.GPUVendor != "":
		return []Backend{Vulkan, CPU}
	default:
		return []Backend{CPU}
	}
}

// Advice says in one line what hardware of the host a build leaves unused, and how to get a better build.
// It never suggests the source that the build came from, and is empty if there is nothing to gain.
// buildFeatures and buildGPUs are the CPU features and the number of GPUs that the loaded build reports.
func (h Host) Advice(library Library, buildFeatures []string, buildGPUs int) string {
	backend := library.backend()
	switch {
	case buildGPUs > 0 && h.GPUVendor == nvidia && backend == Vulkan:
		return "This llama.cpp build uses the NVIDIA GPU through Vulkan, and CUDA is usually faster: " + library.alternative(CUDA)
	case buildGPUs > 0:
		return ""
	case h.GPUVendor != "" && backend != CPU:
		return fmt.Sprintf("This llama.cpp build is for %s but cannot use the %s GPU here: check the driver, and see `baton doctor`.",
			backend.name(), h.GPUVendor)
	case h.GPUVendor != "":
		return fmt.Sprintf("This llama.cpp build cannot use the %s GPU here: %s", h.GPUVendor, library.alternative(h.backends()[0]))
	}
	missing := slices.DeleteFunc(slices.Clone(h.CPUFeatures), func(feature string) bool {
		return slices.Contains(buildFeatures, feature)
	})
	if len(missing) == 0 {
		return ""
	}
	return fmt.Sprintf("This llama.cpp build lacks this CPU's %s, which slows it down: %s",
		strings.Join(missing, " and "), library.alternative(CPU))
}

// majorMinor is a version of CUDA, or a GPU's compute capability.
type majorMinor struct{ major, minor int }

func (d majorMinor) String() string { return fmt.Sprintf("%d.%d", d.major, d.minor) }

func (d majorMinor) before(other majorMinor) bool {
	return d.major < other.major || d.major == other.major && d.minor < other.minor
}

func parseMajorMinor(text string) (d majorMinor, ok bool) {
	_, err := fmt.Sscanf(text, "%d.%d", &d.major, &d.minor)
	return d, err == nil
}

// nvidiaDriver holds what nvidia-smi reports. The zero value is an unknown driver.
type nvidiaDriver struct {
	// cuda is the newest CUDA version that the driver supports.
	cuda majorMinor
	// gpus has each GPU's compute capability.
	gpus []majorMinor
}

var cudaVersion = regexp.MustCompile(`CUDA (?:UMD )?Version\s*:\s*([\d.]+)`)

func readNVIDIADriver(ctx context.Context) (driver nvidiaDriver) {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	summary, _ := exec.CommandContext(ctx, "nvidia-smi").Output()
	if match := cudaVersion.FindSubmatch(summary); match != nil {
		driver.cuda, _ = parseMajorMinor(string(match[1]))
	}
	list, _ := exec.CommandContext(ctx, "nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").Output()
	for line := range strings.Lines(string(list)) {
		if capability, ok := parseMajorMinor(line); ok {
			driver.gpus = append(driver.gpus, capability)
		}
	}
	return driver
}

// canRun returns the reason why the driver cannot run upstream's build for a CUDA toolkit version, or nil if it can.
//
// A driver that is older than the toolkit, but of the same major version, runs the build's machine code but cannot
// compile its PTX. The build has only PTX for data-centre GPUs, so such a GPU would be detected and then fail at its first kernel.
func (d nvidiaDriver) canRun(toolkit majorMinor) error {
	withMachineCode := []majorMinor{{8, 6}, {8, 9}, {12, 0}}
	needsPTX := len(d.gpus) == 0 || slices.ContainsFunc(d.gpus, func(gpu majorMinor) bool { return !slices.Contains(withMachineCode, gpu) })
	beforeTuring := slices.ContainsFunc(d.gpus, func(gpu majorMinor) bool { return gpu.before(majorMinor{7, 5}) })
	switch {
	case d.cuda == majorMinor{} && toolkit.major == 12:
		// With an unknown driver, the older toolkit is the best guess.
		return nil
	case d.cuda == majorMinor{}:
		return fmt.Errorf("nvidia-smi does not say whether the driver supports CUDA %d", toolkit.major)
	case toolkit.major >= 13 && beforeTuring:
		return fmt.Errorf("CUDA %d does not support a GPU of this age", toolkit.major)
	case d.cuda.major < toolkit.major, d.cuda.before(toolkit) && needsPTX:
		return fmt.Errorf("the driver supports only CUDA %s", d.cuda)
	}
	return nil
}
