package llamacpp

import (
	"slices"
	"strings"
	"testing"

	"github.com/baton/baton/services/testkit"
)

// gpusOf parses devices written as NAME@BUS, where the bus "i" marks an integrated GPU.
func gpusOf(devices string) (gpus []GPU) {
	for device := range strings.FieldsSeq(devices) {
		name, bus, _ := strings.Cut(device, "@")
		gpu := GPU{Name: name, Backend: strings.TrimRight(name, "0123456789"), integrated: bus == "i"}
		if !gpu.integrated {
			gpu.BusID = bus
		}
		gpus = append(gpus, gpu)
	}
	return gpus
}

func TestEachCardIsListedOnce(t *testing.T) {
	for devices, want := range map[string]string{
		"CUDA0@0a CUDA1@0b Vulkan0@0B Vulkan1@0a": "CUDA0 CUDA1",
		"CUDA0@0a Vulkan0@0a Vulkan1@0c":          "CUDA0 Vulkan1",
		"CUDA0@0a CUDA1@0a":                       "CUDA0 CUDA1",
		"Vulkan0 Vulkan1":                         "Vulkan0 Vulkan1",
		"Vulkan0@i Vulkan1@0a":                    "Vulkan1",
		"ROCm0@i Vulkan0@i":                       "ROCm0",
	} {
		var names []string
		for i, gpu := range distinctGPUs(gpusOf(devices)) {
			if gpu.number == i {
				names = append(names, gpu.Name)
			}
		}
		if got := strings.Join(names, " "); got != want {
			t.Errorf("%s gave %s", devices, got)
		}
	}
}

func TestAWorkerSeesOnlyItsOwnGPUs(t *testing.T) {
	for _, c := range []struct {
		devices, inherited string
		numbers            []int
		env, names         string
	}{
		{"CUDA0 CUDA1 CUDA2", "", []int{2, 1}, "CUDA_VISIBLE_DEVICES=2,1 GGML_VK_VISIBLE_DEVICES=", "CUDA0 CUDA1"},
		{"CUDA0 CUDA1", "CUDA_VISIBLE_DEVICES=GPU-a,GPU-b", []int{1}, "CUDA_VISIBLE_DEVICES=GPU-b GGML_VK_VISIBLE_DEVICES=", "CUDA0"},
		{"CUDA0 CUDA1", "", nil, "CUDA_VISIBLE_DEVICES=-1 GGML_VK_VISIBLE_DEVICES=", ""},
		{"ROCm0 ROCm1", "CUDA_VISIBLE_DEVICES=4,6", []int{1}, "HIP_VISIBLE_DEVICES=6 GGML_VK_VISIBLE_DEVICES=", "ROCm0"},
		{"Vulkan0 Vulkan1", "GGML_VK_VISIBLE_DEVICES=3,5", []int{1}, "GGML_VK_VISIBLE_DEVICES=5", "Vulkan0"},
		{"CUDA0 Vulkan1", "", []int{1}, "CUDA_VISIBLE_DEVICES=-1", "Vulkan1"},
		{"CUDA0 Vulkan1", "", []int{0}, "CUDA_VISIBLE_DEVICES=0 GGML_VK_VISIBLE_DEVICES=", "CUDA0"},
		{"MTL0", "", []int{0}, "GGML_VK_VISIBLE_DEVICES=", "MTL0"},
		{"", "", nil, "", ""},
	} {
		lookup := func(name string) (string, bool) {
			if value, ok := strings.CutPrefix(c.inherited, name+"="); ok {
				return value, true
			}
			return "", false
		}
		got := testkit.Must(Build{GPUs: gpusOf(c.devices)}.Isolate(c.numbers, lookup))
		if !slices.Equal(got.Env, strings.Fields(c.env)) || !slices.Equal(got.Devices, strings.Fields(c.names)) {
			t.Errorf("%+v gave %+v", c, got)
		}
	}
	_, err := Build{}.Isolate([]int{0}, nil)
	testkit.WantError(t, err, "there is no GPU 0")
}

func TestAnIsolatedGPUKeepsItsNumber(t *testing.T) {
	c := Config{GPUs: []int{3}, Devices: []string{"CUDA0"}}
	chosen := testkit.Must(c.chooseGPUs(gpusOf("CUDA0@0a Vulkan0@0b")))
	if len(chosen) != 1 || chosen[0].Name != "CUDA0" || chosen[0].number != 3 {
		t.Errorf("got %+v", chosen)
	}
	_, err := c.chooseGPUs(nil)
	testkit.WantError(t, err, "CUDA0 is gone")
}
