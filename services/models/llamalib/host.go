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

// Host is the hardware that a build ought to use.
type Host struct {
	OS, Arch    string
	CPUFeatures []string // in llama.cpp's spelling
	// CPUKind differs between CPUs that cannot run each other's native builds.
	CPUKind   string
	GPUVendor string // empty without a GPU
}

// ThisHost looks at this machine.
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

// gpuVendor prefers a maker of discrete cards, since an integrated GPU often sits beside one.
func gpuVendor(root fs.FS) string {
	// The second is where WSL has NVIDIA's driver.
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

// backends lists those that this host may be able to use, best first.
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

// nvidiaDriver is what nvidia-smi says. The zero value is an unknown driver.
type nvidiaDriver struct {
	// cuda is the newest CUDA that it supports.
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

// canRun says why this driver cannot run upstream's build with a CUDA toolkit.
//
// An older driver of the same major version runs that build's machine code, but cannot compile its PTX,
// which is all that it has for data-centre GPUs. Such a GPU would be listed, and fail at its first kernel.
func (d nvidiaDriver) canRun(toolkit majorMinor) error {
	withMachineCode := []majorMinor{{8, 6}, {8, 9}, {12, 0}}
	needsPTX := len(d.gpus) == 0 || slices.ContainsFunc(d.gpus, func(gpu majorMinor) bool { return !slices.Contains(withMachineCode, gpu) })
	beforeTuring := slices.ContainsFunc(d.gpus, func(gpu majorMinor) bool { return gpu.before(majorMinor{7, 5}) })
	switch {
	case d.cuda == majorMinor{} && toolkit.major == 12:
		// The older toolkit is the best guess.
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
