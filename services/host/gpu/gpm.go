//go:build linux && cgo

package gpu

import (
	"math"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// gpm reads GPU Performance Monitoring, which Hopper and later GPUs have. Its metrics are computed from two samples.
// A nil gpm is valid and reads nothing.
type gpm struct {
	library      *library
	device       nvml.Device
	older, newer nvml.GpmSample
	hasOlder     bool
}

// newGPM returns nil if the driver or the GPU lacks GPM.
func newGPM(l *library, device nvml.Device) *gpm {
	if !l.has("GpmSampleAlloc", "GpmSampleGet", "GpmMetricsGet", "GpmSampleFree") {
		return nil
	}
	older, result := l.GpmSampleAlloc()
	if result != nvml.SUCCESS {
		return nil
	}
	newer, result := l.GpmSampleAlloc()
	if result != nvml.SUCCESS {
		_ = older.Free()
		return nil
	}
	m := &gpm{library: l, device: device, older: older, newer: newer}
	// go-nvml passes a wrong struct version when it queries GPM support, so support is tested by taking a sample.
	if result := newer.Get(device); result != nvml.SUCCESS {
		m.free()
		return nil
	}
	return m
}

func (m *gpm) read(into *batonv1.GPU) {
	if m == nil {
		return
	}
	sampled := m.newer.Get(m.device) == nvml.SUCCESS
	defer func() {
		m.older, m.newer = m.newer, m.older
		m.hasOlder = sampled
	}()
	wanted := []struct {
		id    nvml.GpmMetricId
		unit  float64
		field **float64
	}{
		{nvml.GPM_METRIC_SM_UTIL, percent, &into.SmRatio},
		{nvml.GPM_METRIC_DRAM_BW_UTIL, percent, &into.BandwidthRatio},
		{nvml.GPM_METRIC_PCIE_TX_PER_SEC, mebi, &into.PcieTransmitBytesPerSecond},
		{nvml.GPM_METRIC_PCIE_RX_PER_SEC, mebi, &into.PcieReceiveBytesPerSecond},
		{nvml.GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC, mebi, &into.NvlinkTransmitBytesPerSecond},
		{nvml.GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC, mebi, &into.NvlinkReceiveBytesPerSecond},
	}
	query := &nvml.GpmMetricsGetType{NumMetrics: uint32(len(wanted)), Sample1: m.older, Sample2: m.newer}
	for i, metric := range wanted {
		query.Metrics[i].MetricId = uint32(metric.id)
	}
	if !sampled || !m.hasOlder {
		return
	}
	if result := m.library.GpmMetricsGet(query); result != nvml.SUCCESS {
		return
	}
	for i, metric := range wanted {
		if got := query.Metrics[i]; nvml.Return(got.NvmlReturn) == nvml.SUCCESS && !math.IsNaN(got.Value) {
			*metric.field = new(got.Value * metric.unit)
		}
	}
}

func (m *gpm) free() {
	if m != nil {
		_ = m.older.Free()
		_ = m.newer.Free()
	}
}
