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

const (
	percent = 0.01
	milli   = 0.001
	mega    = 1e6
	kibi    = 1 << 10
	mebi    = 1 << 20
)

// device reads one GPU, and keeps what rates need of the reading before.
type device struct {
	nvml.Device
	library *library
	// fixed has the fields that never change.
	fixed *batonv1.GPU
	gpm   *gpm
	lost  bool

	readAt time.Time
	energy counter
	joules float64
	nvlink [2]counter
}

func newDevice(l *library, handle nvml.Device, uuid string) *device {
	d := &device{Device: handle, library: l, gpm: newGPM(l, handle)}
	name, _ := handle.GetName()
	d.fixed = &batonv1.GPU{Uuid: strings.ToValidUTF8(uuid, "?"), Name: strings.ToValidUTF8(name, "?")}
	d.fixed.MaxSmClockHertz = ask(d, "MaxClockInfo", mega, with(handle.GetMaxClockInfo, nvml.CLOCK_SM))

	// Memory moves data twice in each of the cycles that NVML counts.
	d.fixed.PeakBandwidthBytesPerSecond = product(
		ask(d, "MemoryBusWidth", 1.0/8, handle.GetMemoryBusWidth), ask(d, "MaxClockInfo", 2*mega, with(handle.GetMaxClockInfo, nvml.CLOCK_MEM)))
	if l.has("DeviceGetCudaComputeCapability") {
		if major, minor, result := handle.GetCudaComputeCapability(); result == nvml.SUCCESS {
			d.fixed.PeakFlops = product(ask(d, "NumGpuCores", flopsPerCycle(name, major, minor), handle.GetNumGpuCores), d.fixed.MaxSmClockHertz)
		}
	}
	return d
}

// flopsPerCycle estimates the tensor cores' dense 16-bit operations for each CUDA core.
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

func product(a, b *float64) *float64 {
	if a == nil || b == nil || *a == 0 || *b == 0 {
		return nil
	}
	return new(*a * *b)
}

func with[Argument any](get func(Argument) (uint32, nvml.Return), argument Argument) func() (uint32, nvml.Return) {
	return func() (uint32, nvml.Return) { return get(argument) }
}

// try calls nvmlDeviceGet<name>, if the driver has it.
func try[T any](d *device, name string, get func() (T, nvml.Return)) (value T, ok bool) {
	if !d.library.has("DeviceGet" + name) {
		return value, false
	}
	value, result := get()
	d.lost = d.lost || result == nvml.ERROR_GPU_IS_LOST
	return value, result == nvml.SUCCESS
}

func ask[T int | uint32 | uint64](d *device, name string, unit float64, get func() (T, nvml.Return)) *float64 {
	if value, ok := try(d, name, get); ok {
		return new(float64(value) * unit)
	}
	return nil
}

func (d *device) read(now time.Time) *batonv1.GPU {
	g := proto.CloneOf(d.fixed)
	if memory, ok := try(d, "MemoryInfo", d.GetMemoryInfo); ok {
		g.MemoryTotalBytes, g.MemoryUsedBytes = new(float64(memory.Total)), new(float64(memory.Used))
	}
	if busy, ok := try(d, "UtilizationRates", d.GetUtilizationRates); ok {
		g.BusyRatio, g.MemoryBusyRatio = new(float64(busy.Gpu)*percent), new(float64(busy.Memory)*percent)
	}
	g.PowerWatts, g.PowerLimitWatts = ask(d, "PowerUsage", milli, d.GetPowerUsage), ask(d, "EnforcedPowerLimit", milli, d.GetEnforcedPowerLimit)
	g.TemperatureCelsius = ask(d, "Temperature", 1, with(d.GetTemperature, nvml.TEMPERATURE_GPU))
	g.SmClockHertz = ask(d, "ClockInfo", mega, with(d.GetClockInfo, nvml.CLOCK_SM))
	g.MemoryClockHertz = ask(d, "ClockInfo", mega, with(d.GetClockInfo, nvml.CLOCK_MEM))
	if mask, ok := try(d, "CurrentClocksEventReasons", d.GetCurrentClocksEventReasons); ok {
		setThrottle(g, mask)
	} else if mask, ok := try(d, "CurrentClocksThrottleReasons", d.GetCurrentClocksThrottleReasons); ok {
		setThrottle(g, mask)
	}
	if total := ask(d, "TotalEnergyConsumption", milli, d.GetTotalEnergyConsumption); total != nil {
		rise, _ := d.energy.rise(total)
		d.joules += rise
		g.EnergyJoules = new(d.joules)
	}

	d.gpm.read(g)
	if g.PcieTransmitBytesPerSecond == nil || g.PcieReceiveBytesPerSecond == nil {
		// Each of these samples for 20 ms.
		g.PcieTransmitBytesPerSecond = ask(d, "PcieThroughput", kibi, with(d.GetPcieThroughput, nvml.PCIE_UTIL_TX_BYTES))
		g.PcieReceiveBytesPerSecond = ask(d, "PcieThroughput", kibi, with(d.GetPcieThroughput, nvml.PCIE_UTIL_RX_BYTES))
	}
	rates := d.nvlinkRates(now.Sub(d.readAt).Seconds())
	g.NvlinkTransmitBytesPerSecond = cmp.Or(g.NvlinkTransmitBytesPerSecond, rates[0])
	g.NvlinkReceiveBytesPerSecond = cmp.Or(g.NvlinkReceiveBytesPerSecond, rates[1])
	d.readAt = now
	return g
}

func (d *device) nvlinkRates(seconds float64) (rates [2]*float64) {
	const allLinks = math.MaxUint32
	fields := []nvml.FieldValue{{FieldId: nvml.FI_DEV_NVLINK_THROUGHPUT_DATA_TX, ScopeId: allLinks}, {FieldId: nvml.FI_DEV_NVLINK_THROUGHPUT_DATA_RX, ScopeId: allLinks}}
	_, answered := try(d, "FieldValues", func() (bool, nvml.Return) { return true, d.GetFieldValues(fields) })
	for i, field := range fields {
		var total *float64
		if answered && nvml.Return(field.NvmlReturn) == nvml.SUCCESS && nvml.ValueType(field.ValueType) == nvml.VALUE_TYPE_UNSIGNED_LONG_LONG {
			total = new(float64(binary.NativeEndian.Uint64(field.Value[:])) * kibi)
		}
		if rise, ok := d.nvlink[i].rise(total); ok && seconds > 0 {
			rates[i] = new(rise / seconds)
		}
	}
	return rates
}

// counter follows one of the driver's, which starts again when the driver is reloaded.
type counter struct{ last *float64 }

func (c *counter) rise(now *float64) (by float64, known bool) {
	before := c.last
	c.last = now
	if before == nil || now == nil || *now < *before {
		return 0, false
	}
	return *now - *before, true
}
