package llamalib

import (
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/cpu"
)

// Host is the hardware that a build ought to use.
type Host struct {
	CPUFeatures []string // in llama.cpp's spelling
	GPUVendor   string   // empty without a GPU
}

// ThisHost looks at this machine.
func ThisHost() Host {
	host := Host{GPUVendor: gpuVendor(os.DirFS("/"))}
	if cpu.X86.HasAVX2 {
		host.CPUFeatures = append(host.CPUFeatures, "AVX2")
	}
	if cpu.X86.HasAVX512F {
		host.CPUFeatures = append(host.CPUFeatures, "AVX512")
	}
	if cpu.ARM64.HasASIMDDP {
		host.CPUFeatures = append(host.CPUFeatures, "DOTPROD")
	}
	return host
}

func gpuVendor(root fs.FS) string {
	if nodes, _ := fs.Glob(root, "dev/nvidia[0-9]*"); len(nodes) > 0 {
		return "NVIDIA"
	}
	vendors := map[string]string{"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
	nodes, _ := fs.Glob(root, "dev/dri/renderD*")
	for _, node := range nodes {
		id, _ := fs.ReadFile(root, "sys/class/drm/"+strings.TrimPrefix(node, "dev/dri/")+"/device/vendor")
		if vendor, ok := vendors[strings.TrimSpace(string(id))]; ok {
			return vendor
		}
	}
	return ""
}

// Advice says in one line what a build leaves unused on this host and how to get
// a better one. It is empty if there is nothing to gain.
func (h Host) Advice(buildFeatures []string, buildGPUs int) string {
	const release = "`baton engine install --from release`"
	switch {
	case buildGPUs > 0:
		return ""
	case h.GPUVendor == "NVIDIA":
		return "This llama.cpp build cannot use the NVIDIA GPU here: check the driver, then pass a CUDA build of b" +
			Build + " with --llama-lib, or get a Vulkan one with " + release + "."
	case h.GPUVendor != "":
		return fmt.Sprintf("This llama.cpp build cannot use the %s GPU here: install its Vulkan driver, and get a Vulkan build with %s.",
			h.GPUVendor, release)
	}
	missing := slices.DeleteFunc(slices.Clone(h.CPUFeatures), func(feature string) bool {
		return slices.Contains(buildFeatures, feature)
	})
	if len(missing) == 0 {
		return ""
	}
	return fmt.Sprintf("This llama.cpp build lacks this CPU's %s, which slows decoding: get a faster one with %s.",
		strings.Join(missing, " and "), release)
}
