//go:build linux && cgo

package gpu

import (
	"cmp"
	"encoding/binary"
	"math"
	"strings"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Factors from NVML's units to base units.
const (
	percent = 0.01
	milli   = 0.001
	mega    = 1e6
	kibi    = 1 << 10
	mebi    = 1 << 20
)

// device reads one GPU. It remembers the previous values of the driver's counters, to turn them into rates.
type device struct {
	nvml.Device
	library *library
	// static has the fields of a reading that never change.
	static *batonv1.GPU
	gpm    *gpm
	lost   bool

	readAt time.Time
	energy counter
	joules float64
	nvlink [2]counter
}

func newDevice(l *library, handle nvml.Device, uuid string) *device {
	d := &device{Device: handle, library: l, gpm: newGPM(l, handle)}
	name, _ := handle.GetName()
	d.static = &batonv1.GPU{Uuid: strings.ToValidUTF8(uuid, "?"), Name: strings.ToValidUTF8(name, "?")}
	d.static.MaxSmClockHertz = queryScaled(d, "MaxClockInfo", mega, bind(handle.GetMaxClockInfo, nvml.CLOCK_SM))

	// The memory has a double data rate: it transfers twice in each clock cycle that NVML reports.
	busBytes := queryScaled(d, "MemoryBusWidth", 1.0/8, handle.GetMemoryBusWidth)
	transfersPerSecond := queryScaled(d, "MaxClockInfo", 2*mega, bind(handle.GetMaxClockInfo, nvml.CLOCK_MEM))
	d.static.PeakBandwidthBytesPerSecond = product(busBytes, transfersPerSecond)
	if l.has("DeviceGetCudaComputeCapability") {
		if major, minor, result := handle.GetCudaComputeCapability(); result == nvml.SUCCESS {
			perCycle := queryScaled(d, "NumGpuCores", flopsPerCycle(name, major, minor), handle.GetNumGpuCores)
			d.static.PeakFlops = product(perCycle, d.static.MaxSmClockHertz)
		}
	}
	return d
}

// flopsPerCycle estimates how many dense 16-bit operations the tensor cores do in one cycle, per CUDA core,
// from the GPU's compute capability.
func flopsPerCycle(name string, major, minor int) float64 {
	switch {
	case major < 7:
		return 2
	case major == 7:
		return 16
	// An H20 is a Hopper with most of its tensor throughput cut.
	case strings.Contains(name, "H20") && !strings.Contains(name, "H200"):
		return 8
	case major == 8 && minor == 0, major == 9:
		return 32
	case major == 10:
		return 64
	default:
		return 8
	}
}

// product returns nil if either reading is unknown or zero.
func product(a, b *float64) *float64 {
	if a == nil || b == nil || *a == 0 || *b == 0 {
		return nil
	}
	return new(*a * *b)
}

// bind fixes the argument of an NVML getter.
func bind[Argument any](get func(Argument) (uint32, nvml.Return), argument Argument) func() (uint32, nvml.Return) {
	return func() (uint32, nvml.Return) { return get(argument) }
}

// query calls get, which wraps the function nvmlDeviceGet<name>, unless the driver lacks that function.
// It also notes whether the driver reports the GPU as lost.
func query[T any](d *device, name string, get func() (T, nvml.Return)) (value T, ok bool) {
	if !d.library.has("DeviceGet" + name) {
		return value, false
	}
	value, result := get()
	d.lost = d.lost || result == nvml.ERROR_GPU_IS_LOST
	return value, result == nvml.SUCCESS
}

// queryScaled is query for a number, which it multiplies by unit. It returns nil if the number is not available.
func queryScaled[T int | uint32 | uint64](d *device, name string, unit float64, get func() (T, nvml.Return)) *float64 {
	if value, ok := query(d, name, get); ok {
		return new(float64(value) * unit)
	}
	return nil
}

func (d *device) read(now time.Time) *batonv1.GPU {
	g := proto.CloneOf(d.static)
	if memory, ok := query(d, "MemoryInfo", d.GetMemoryInfo); ok {
		g.MemoryTotalBytes = new(float64(memory.Total))
		g.MemoryUsedBytes = new(float64(memory.Used))
	}
	if busy, ok := query(d, "UtilizationRates", d.GetUtilizationRates); ok {
		g.BusyRatio = new(float64(busy.Gpu) * percent)
		g.MemoryBusyRatio = new(float64(busy.Memory) * percent)
	}
	g.PowerWatts = queryScaled(d, "PowerUsage", milli, d.GetPowerUsage)
	g.PowerLimitWatts = queryScaled(d, "EnforcedPowerLimit", milli, d.GetEnforcedPowerLimit)
	g.TemperatureCelsius = queryScaled(d, "Temperature", 1, bind(d.GetTemperature, nvml.TEMPERATURE_GPU))
	g.SmClockHertz = queryScaled(d, "ClockInfo", mega, bind(d.GetClockInfo, nvml.CLOCK_SM))
	g.MemoryClockHertz = queryScaled(d, "ClockInfo", mega, bind(d.GetClockInfo, nvml.CLOCK_MEM))
	// Older drivers have the same function under the second name.
	if mask, ok := query(d, "CurrentClocksEventReasons", d.GetCurrentClocksEventReasons); ok {
		setThrottle(g, mask)
	} else if mask, ok := query(d, "CurrentClocksThrottleReasons", d.GetCurrentClocksThrottleReasons); ok {
		setThrottle(g, mask)
	}
	if total := queryScaled(d, "TotalEnergyConsumption", milli, d.GetTotalEnergyConsumption); total != nil {
		delta, _ := d.energy.update(total)
		d.joules += delta
		g.EnergyJoules = new(d.joules)
	}

	d.gpm.read(g)
	if g.PcieTransmitBytesPerSecond == nil || g.PcieReceiveBytesPerSecond == nil {
		// These calls are a fallback for GPUs without GPM, because each blocks for 20 ms while it samples.
		g.PcieTransmitBytesPerSecond = queryScaled(d, "PcieThroughput", kibi, bind(d.GetPcieThroughput, nvml.PCIE_UTIL_TX_BYTES))
		g.PcieReceiveBytesPerSecond = queryScaled(d, "PcieThroughput", kibi, bind(d.GetPcieThroughput, nvml.PCIE_UTIL_RX_BYTES))
	}
	rates := d.nvlinkRates(now.Sub(d.readAt).Seconds())
	g.NvlinkTransmitBytesPerSecond = cmp.Or(g.NvlinkTransmitBytesPerSecond, rates[0])
	g.NvlinkReceiveBytesPerSecond = cmp.Or(g.NvlinkReceiveBytesPerSecond, rates[1])
	d.readAt = now
	return g
}

// nvlinkRates returns the bytes per second transmitted and received since the previous reading, which was seconds ago.
func (d *device) nvlinkRates(seconds float64) (rates [2]*float64) {
	const allLinks = math.MaxUint32
	fields := []nvml.FieldValue{
		{FieldId: nvml.FI_DEV_NVLINK_THROUGHPUT_DATA_TX, ScopeId: allLinks},
		{FieldId: nvml.FI_DEV_NVLINK_THROUGHPUT_DATA_RX, ScopeId: allLinks},
	}
	_, answered := query(d, "FieldValues", func() (bool, nvml.Return) { return true, d.GetFieldValues(fields) })
	for i, field := range fields {
		var total *float64
		valid := answered && nvml.Return(field.NvmlReturn) == nvml.SUCCESS
		if valid && nvml.ValueType(field.ValueType) == nvml.VALUE_TYPE_UNSIGNED_LONG_LONG {
			total = new(float64(binary.NativeEndian.Uint64(field.Value[:])) * kibi)
		}
		delta, known := d.nvlink[i].update(total)
		if known && seconds > 0 {
			rates[i] = new(delta / seconds)
		}
	}
	return rates
}

// counter tracks one of the driver's cumulative counters, which restart from zero when the driver is reloaded.
type counter struct{ last *float64 }

// update stores a new value and returns the increase. The increase is unknown after a reset or a missing value.
func (c *counter) update(now *float64) (delta float64, known bool) {
	before := c.last
	c.last = now
	if before == nil || now == nil || *now < *before {
		return 0, false
	}
	return *now - *before, true
}
