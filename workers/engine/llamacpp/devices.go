package llamacpp

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/hybridgroup/yzma/pkg/llama"
	"golang.org/x/sys/unix"
)

// GPU is a device. Its place in Build.GPUs is the number that settings use.
type GPU struct {
	// Name is the backend and the device's index within it, such as CUDA1.
	Name        string `json:"name"`
	Description string `json:"description"`
	Backend     string `json:"backend"`
	// BusID is empty for a device that is not on PCI.
	BusID       string `json:"pci_bus_id"`
	MemoryBytes uint64 `json:"memory_bytes"`

	number     int
	integrated bool
	device     llama.GGMLBackendDevice
}

// deviceProperties is ggml_backend_dev_props, with room to spare for its capabilities.
type deviceProperties struct {
	_, _       uintptr // name, description
	_          uint64  // free memory
	totalBytes uint64
	_          int32 // type
	busID      *byte
	_          [256]byte
}

// allGPUs lists the devices of every backend, in ggml's order: CUDA and ROCm come before Vulkan.
func allGPUs() (gpus []GPU) {
	for i := range llama.GGMLBackendDeviceCount() {
		device := llama.GGMLBackendDeviceGet(i)
		kind := llama.GGMLBackendDevType(device)
		if kind != llama.GGMLBackendDeviceTypeGPU && kind != llama.GGMLBackendDeviceTypeIGPU {
			continue
		}
		properties := new(deviceProperties)
		native.deviceProperties(device, properties)
		gpus = append(gpus, GPU{
			Name:        llama.GGMLBackendDeviceName(device),
			Description: llama.GGMLBackendDeviceDescription(device),
			Backend:     llama.GGMLBackendRegName(llama.GGMLBackendDeviceBackendReg(device)),
			BusID:       unix.BytePtrToString(properties.busID),
			MemoryBytes: properties.totalBytes,
			integrated:  kind == llama.GGMLBackendDeviceTypeIGPU,
			device:      device,
		})
	}
	return gpus
}

// distinctGPUs numbers the cards, each under the first backend that lists it. Devices of one backend
// may share a bus id, as MIG instances do. Integrated GPUs count only where there is no other.
func distinctGPUs(all []GPU) (gpus []GPU) {
	hasDiscrete := slices.ContainsFunc(all, func(g GPU) bool { return !g.integrated })
	for _, gpu := range all {
		listed := slices.ContainsFunc(gpus, func(earlier GPU) bool {
			sameCard := gpu.BusID != "" && strings.EqualFold(gpu.BusID, earlier.BusID) || gpu.integrated
			return sameCard && gpu.Backend != earlier.Backend
		})
		if listed || gpu.integrated && hasDiscrete {
			continue
		}
		gpu.number = len(gpus)
		gpus = append(gpus, gpu)
	}
	return gpus
}

// pick returns the GPUs with these numbers.
func pick(gpus []GPU, numbers []int) (chosen []GPU, err error) {
	for _, i := range numbers {
		if i < 0 || i >= len(gpus) {
			return nil, fmt.Errorf("there is no GPU %d: this llama.cpp build sees %d; `baton engine info` lists them", i, len(gpus))
		}
		chosen = append(chosen, gpus[i])
	}
	return chosen, nil
}

// canSplitRows reports whether the GPU's backend has the row split, which CUDA and Vulkan lack in 1.x.
func (g GPU) canSplitRows() bool {
	return native.backendFunction(llama.GGMLBackendDeviceBackendReg(g.device), "ggml_backend_split_buffer_type") != 0
}

// Isolation is what makes a process see only some GPUs. Otherwise it would take memory on every card.
type Isolation struct {
	// Env must be set before the library is loaded.
	Env []string
	// Devices are the names that the GPUs then have, for Config.Devices.
	Devices []string
}

// Isolate hides all GPUs but those with these numbers. lookupEnv reads the environment that the build was inspected in.
func (b Build) Isolate(numbers []int, lookupEnv func(string) (string, bool)) (Isolation, error) {
	chosen, err := pick(b.GPUs, numbers)
	if err != nil {
		return Isolation{}, err
	}
	var isolation Isolation
	for _, gpu := range chosen {
		isolation.Devices = append(isolation.Devices, gpu.Name)
	}
	for _, backend := range []struct{ name, variable string }{
		{"CUDA", "CUDA_VISIBLE_DEVICES"}, {"ROCm", "HIP_VISIBLE_DEVICES"}, {"Vulkan", "GGML_VK_VISIBLE_DEVICES"},
	} {
		// Vulkan may see a card that is listed under another backend.
		listed := slices.ContainsFunc(b.GPUs, func(g GPU) bool { return g.Backend == backend.name || backend.name == "Vulkan" })
		used := slices.ContainsFunc(chosen, func(g GPU) bool { return g.Backend == backend.name })
		inherited, restricted := lookupEnv(backend.variable)
		if backend.name == "ROCm" && !restricted {
			// HIP obeys CUDA's variable where its own is not set.
			inherited, restricted = lookupEnv("CUDA_VISIBLE_DEVICES")
		}
		// Vulkan's variable counts devices that ggml does not list, so the right index is known only where the user has set it.
		// Vulkan takes no memory on a device that is not used.
		if !listed || backend.name == "Vulkan" && used && !restricted {
			continue
		}
		entries := strings.FieldsFunc(inherited, func(r rune) bool { return r == ',' || r == ' ' })
		var visible []string
		for i, gpu := range chosen {
			if gpu.Backend != backend.name {
				continue
			}
			entry := strings.TrimPrefix(gpu.Name, backend.name)
			if index, err := strconv.Atoi(entry); err == nil && index < len(entries) {
				entry = entries[index]
			}
			isolation.Devices[i] = backend.name + strconv.Itoa(len(visible))
			visible = append(visible, entry)
		}
		if len(visible) == 0 && backend.name != "Vulkan" {
			// HIP takes an empty list for no restriction. Both it and CUDA stop at an invalid index.
			visible = []string{"-1"}
		}
		isolation.Env = append(isolation.Env, backend.variable+"="+strings.Join(visible, ","))
	}
	return isolation, nil
}
