package llamacpp

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/hybridgroup/yzma/pkg/llama"
	"golang.org/x/sys/unix"
)

// GPU is a device that llama.cpp can use. Settings refer to a GPU by its index in Build.GPUs.
type GPU struct {
	// Name is the backend and the device's index within it, such as CUDA1.
	Name        string `json:"name"`
	Description string `json:"description"`
	Backend     string `json:"backend"`
	// BusID is empty for a device that is not on PCI.
	BusID       string `json:"pci_bus_id"`
	MemoryBytes uint64 `json:"memory_bytes"`

	// number is the GPU's index in Build.GPUs.
	number     int
	integrated bool
	device     llama.GGMLBackendDevice
}

// canSplitRows reports whether the GPU's backend supports the row split mode. CUDA and Vulkan do not in llama.cpp 1.x.
func (g GPU) canSplitRows() bool {
	return native.backendFunction(llama.GGMLBackendDeviceBackendReg(g.device), "ggml_backend_split_buffer_type") != 0
}

// deviceProperties mirrors ggml_backend_dev_props, with spare room at the end for the capabilities.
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

// distinctGPUs lists and numbers each card once, under the first backend that has it. Devices of the same backend are
// distinct even if they share a bus id, as MIG instances do. Integrated GPUs are listed only if there is no discrete one.
func distinctGPUs(all []GPU) (gpus []GPU) {
	hasDiscrete := slices.ContainsFunc(all, func(g GPU) bool { return !g.integrated })
	for _, gpu := range all {
		listed := slices.ContainsFunc(gpus, func(earlier GPU) bool {
			sameBus := gpu.BusID != "" && strings.EqualFold(gpu.BusID, earlier.BusID)
			sameCard := sameBus || gpu.integrated
			return sameCard && gpu.Backend != earlier.Backend
		})
		if listed || (gpu.integrated && hasDiscrete) {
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

// Isolation makes a worker process see only some of the machine's GPUs. Without it, the process would take memory on every GPU.
type Isolation struct {
	// Env has the environment variables to start the process with. They must be set before the library is loaded.
	Env []string
	// Devices has the name that each chosen GPU has in that process, for Config.Devices.
	Devices []string
}

// backend is a ggml backend whose devices can be hidden with an environment variable.
type backend struct {
	// name is the prefix of its devices' names, as in CUDA1.
	name string
	// variable lists the devices that stay visible.
	variable string
	// none is the value of the variable that hides every device.
	none string
}

// HIP reads an empty list as no restriction, but both HIP and CUDA stop at an invalid index.
var (
	cuda   = backend{name: "CUDA", variable: "CUDA_VISIBLE_DEVICES", none: "-1"}
	rocm   = backend{name: "ROCm", variable: "HIP_VISIBLE_DEVICES", none: "-1"}
	vulkan = backend{name: "Vulkan", variable: "GGML_VK_VISIBLE_DEVICES", none: ""}
)

func (b backend) hasAnyOf(gpus []GPU) bool {
	return slices.ContainsFunc(gpus, func(g GPU) bool { return g.Backend == b.name })
}

// Isolate returns the Isolation that hides all GPUs except those with these numbers. lookupEnv reads the environment in which
// the build was inspected, which may already hide some.
func (b Build) Isolate(numbers []int, lookupEnv func(string) (string, bool)) (Isolation, error) {
	chosen, err := pick(b.GPUs, numbers)
	if err != nil {
		return Isolation{}, err
	}
	var isolation Isolation
	for _, gpu := range chosen {
		isolation.Devices = append(isolation.Devices, gpu.Name)
	}

	if cuda.hasAnyOf(b.GPUs) {
		inherited, _ := lookupEnv(cuda.variable)
		isolation.restrict(cuda, inherited, chosen)
	}

	if rocm.hasAnyOf(b.GPUs) {
		inherited, isSet := lookupEnv(rocm.variable)
		if !isSet {
			// HIP obeys CUDA's variable if its own is not set.
			inherited, _ = lookupEnv(cuda.variable)
		}
		isolation.restrict(rocm, inherited, chosen)
	}

	// Vulkan is restricted if there is any GPU at all, because it can also see a card that is listed under another backend.
	//
	// Its variable counts devices that ggml does not list, so the index of a chosen Vulkan device is known only if the user has
	// set the variable. Otherwise all stay visible, which is harmless: Vulkan takes no memory on a device that it does not use.
	inherited, isSet := lookupEnv(vulkan.variable)
	indexesKnown := isSet || !vulkan.hasAnyOf(chosen)
	if len(b.GPUs) > 0 && indexesKnown {
		isolation.restrict(vulkan, inherited, chosen)
	}
	return isolation, nil
}

// restrict sets a backend's variable so that only its chosen GPUs are visible. The backend then numbers those from 0, so they
// are renamed in Devices. inherited is the variable's value when the GPUs were listed.
func (iso *Isolation) restrict(b backend, inherited string, chosen []GPU) {
	inheritedIDs := strings.FieldsFunc(inherited, func(r rune) bool { return r == ',' || r == ' ' })
	var visible []string
	for i, gpu := range chosen {
		if gpu.Backend != b.name {
			continue
		}
		// The number in a GPU's name is its place in the inherited list, if there is one.
		id := strings.TrimPrefix(gpu.Name, b.name)
		if index, err := strconv.Atoi(id); err == nil && index < len(inheritedIDs) {
			id = inheritedIDs[index]
		}
		iso.Devices[i] = b.name + strconv.Itoa(len(visible))
		visible = append(visible, id)
	}
	value := b.none
	if len(visible) > 0 {
		value = strings.Join(visible, ",")
	}
	iso.Env = append(iso.Env, b.variable+"="+value)
}
