package llamalib

import (
	"fmt"
	"slices"
	"strings"
)

// Advice says in one line what a build leaves unused on this host, and how to get a better one.
// It never names the source that the build came from, and is empty if there is nothing to gain.
func (h Host) Advice(library Library, buildFeatures []string, buildGPUs int) string {
	backend := library.backend()
	switch {
	case buildGPUs > 0 && h.GPUVendor == nvidia && backend == Vulkan:
		return "This llama.cpp build uses the NVIDIA GPU through Vulkan, and CUDA is usually faster: " + library.alternative(CUDA)
	case buildGPUs > 0:
		return ""
	case h.GPUVendor != "" && backend != CPU:
		return fmt.Sprintf("This llama.cpp build is for %s but cannot use the %s GPU here: check the driver, and see `baton doctor`.", backend.name(), h.GPUVendor)
	case h.GPUVendor != "":
		return fmt.Sprintf("This llama.cpp build cannot use the %s GPU here: %s", h.GPUVendor, library.alternative(h.backends()[0]))
	}
	missing := slices.DeleteFunc(slices.Clone(h.CPUFeatures), func(feature string) bool {
		return slices.Contains(buildFeatures, feature)
	})
	if len(missing) == 0 {
		return ""
	}
	return fmt.Sprintf("This llama.cpp build lacks this CPU's %s, which slows it down: %s", strings.Join(missing, " and "), library.alternative(CPU))
}

// alternative says how to get a build for a backend from another source than this library's.
func (l Library) alternative(backend Backend) string {
	switch {
	case l.From == Release && backend == CPU:
		return "build one with `baton engine install --from source`."
	case l.From == Release:
		return fmt.Sprintf("install the %s toolkit, and build one with `baton engine install --from source`.", backend.name())
	case l.From == "":
		return "leave out --llama-lib, and Baton installs a build for this machine."
	default:
		return "get another with `baton engine install --from release`."
	}
}
