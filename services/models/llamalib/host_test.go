package llamalib

import (
	"testing"
	"testing/fstest"
)

func TestTheGPUVendorIsDetected(t *testing.T) {
	vendor := func(id string) *fstest.MapFile { return &fstest.MapFile{Data: []byte(id + "\n")} }
	for want, root := range map[string]fstest.MapFS{
		"":     {"dev/dri/renderD128": {}, "sys/class/drm/renderD128/device/vendor": vendor("0x1af4")},
		nvidia: {"dev/nvidia0": {}},
		amd: {
			"dev/dri/renderD128": {}, "sys/class/drm/renderD128/device/vendor": vendor("0x8086"),
			"dev/dri/renderD129": {}, "sys/class/drm/renderD129/device/vendor": vendor("0x1002"),
		},
	} {
		if got := gpuVendor(root); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestABuildsProgressIsRead(t *testing.T) {
	for line, want := range map[string]int{
		"[40/80] Building CXX": 50, "[  7%] Building C": 7, "[2/2] Linking vulkan-shaders-gen": 0, "warning: [1/2]": 0,
	} {
		if got := percentBuilt(line); got != want {
			t.Errorf("%q gave %d", line, got)
		}
	}
}
