//go:build linux && cgo

package gpu

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

func wantReading(t *testing.T, got *batonv1.GPU, text string) {
	t.Helper()
	want := new(batonv1.GPU)
	testkit.Check(t, prototext.Unmarshal([]byte(text), want))
	if !proto.Equal(got, want) {
		t.Errorf("the reading is\n%v\nwant\n%v", got, want)
	}
}

// This is one long test because a process can bind NVML's symbols only once.
func TestTheRealBindingReadsAStandIn(t *testing.T) {
	standIn := testkit.BuildNVML(t)
	if _, err := openLibrary(nvml.New(nvml.WithLibraryPath(standIn.Library()+".absent")), nil); !errors.Is(err, ErrUnavailable) {
		t.Errorf("without a driver, the error is %v", err)
	}
	api := nvml.New(nvml.WithLibraryPath(standIn.Library()))
	_, err := openLibrary(api, []string{"GPU-l40s", "GPU-other"})
	testkit.WantError(t, err, `"GPU-other"`, "Not Found")

	every := testkit.Must(openLibrary(api, []string{"all"}))
	if readings, _ := every.read(time.Now()); len(readings) != 3 || readings[1].GetUuid() != "GPU-h200" {
		t.Errorf("all GPUs are %v", readings)
	}
	every.close()

	m := newMonitor(testkit.Must(openLibrary(api, []string{"0000:01:00.0", "GPU-h200", "GPU-bare", "GPU-l40s"})))
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	running.Go(func() { m.Run(ctx, func() {}) })
	var all []*batonv1.GPU
	var fault string
	await := func(what string, holds func() bool) {
		t.Helper()
		testkit.Eventually(t, what, func() bool {
			all, fault = m.State()
			return holds()
		})
	}
	await("GPM has two samples", func() bool { return len(all) == 3 && all[1].SmRatio != nil })
	l40s := proto.CloneOf(all[0])
	h200 := all[1]
	if joules := l40s.GetEnergyJoules(); joules <= 0 || h200.GetEnergyJoules() <= joules {
		t.Errorf("they have used %v J and %v J", joules, h200.GetEnergyJoules())
	}
	l40s.EnergyJoules = nil
	wantReading(t, l40s, `uuid: "GPU-l40s" name: "Stand-in L40S" memory_total_bytes: 51539607552 memory_used_bytes: 12884901888
		busy_ratio: 0.75 memory_busy_ratio: 0.5 power_watts: 300 power_limit_watts: 700 temperature_celsius: 60
		sm_clock_hertz: 2.52e9 max_sm_clock_hertz: 2.52e9 memory_clock_hertz: 9.001e9 throttled: false
		pcie_transmit_bytes_per_second: 1024 pcie_receive_bytes_per_second: 2048
		peak_flops: 366.42816e12 peak_bandwidth_bytes_per_second: 864.096e9`)
	if h200.GetSmRatio() != 0.02 || h200.GetBandwidthRatio() != 0.1 || h200.GetPcieReceiveBytesPerSecond() != 21*mebi ||
		h200.GetNvlinkReceiveBytesPerSecond() != 60*mebi || h200.NvlinkTransmitBytesPerSecond != nil {
		t.Errorf("the H200 reads %v", h200)
	}
	wantReading(t, all[2], `uuid: "GPU-bare" name: "Stand-in without sensors"`)

	standIn.Steer(t, "throttle", 0, 0x41)
	standIn.Steer(t, "xid", 1, 31)
	await("the heat and the XID show", func() bool { return all[0].GetThrottled() && all[1].GetXids()[31] == 1 })
	if !slices.Equal(all[0].GetThrottleReasons(), []string{"hardware_thermal"}) || len(all[0].GetXids()) > 0 || fault != "" {
		t.Errorf("the fault is %q, and the first GPU reads %v", fault, all[0])
	}
	standIn.Steer(t, "xid", 1, 79)
	await("the fatal XID shows", func() bool { return fault != "" })
	testkit.WantText(t, fault, "GPU-h200", "XID 79")
}

// mockMonitor returns a monitor whose driver has only the named functions. Calling any other function panics.
func mockMonitor(device *mock.Device, functions ...string) *Monitor {
	device.GetUUIDFunc = func() (string, nvml.Return) { return "GPU-0", nvml.SUCCESS }
	device.GetNameFunc = func() (string, nvml.Return) { return "", nvml.ERROR_NOT_SUPPORTED }
	return newMonitor(testkit.Must(openLibrary(&mock.Interface{
		InitFunc:                  func() nvml.Return { return nvml.SUCCESS },
		DeviceGetHandleByUUIDFunc: func(string) (nvml.Device, nvml.Return) { return device, nvml.SUCCESS },
		ExtensionsFunc: func() nvml.ExtendedInterface {
			return &mock.ExtendedInterface{LookupSymbolFunc: func(name string) error {
				if !slices.Contains(functions, strings.TrimPrefix(name, "nvmlDeviceGet")) {
					return errors.New("no such symbol")
				}
				return nil
			}}
		},
	}, []string{"GPU-0"})))
}

func TestCountersOutlastAResetAndALostGPUIsAFault(t *testing.T) {
	count := uint64(5000)
	result := nvml.SUCCESS
	m := mockMonitor(&mock.Device{
		GetTotalEnergyConsumptionFunc: func() (uint64, nvml.Return) { return count, result },
		GetFieldValuesFunc: func(fields []nvml.FieldValue) nvml.Return {
			fields[0].ValueType = uint32(nvml.VALUE_TYPE_UNSIGNED_LONG_LONG)
			fields[1].NvmlReturn = uint32(nvml.ERROR_NOT_SUPPORTED)
			binary.NativeEndian.PutUint64(fields[0].Value[:], count)
			return result
		},
	}, "TotalEnergyConsumption", "FieldValues")
	now := time.Now()
	m.sample(now)
	step := func(to uint64, want string) (fault string) {
		t.Helper()
		count = to
		now = now.Add(2 * time.Second)
		m.sample(now)
		readings, fault := m.State()
		wantReading(t, readings[0], `uuid: "GPU-0" `+want)
		return fault
	}
	step(7000, "energy_joules: 2 nvlink_transmit_bytes_per_second: 1024000")
	step(1000, "energy_joules: 2")
	step(2000, "energy_joules: 3 nvlink_transmit_bytes_per_second: 512000")
	result = nvml.ERROR_GPU_IS_LOST
	testkit.WantText(t, step(0, ""), "GPU-0 has fallen off the bus")
}

func TestAPowerCapThrottlesOnlyIfItTakesMuchOfTheClock(t *testing.T) {
	for _, c := range []struct {
		mask      uint64
		megahertz uint32
		want      bool
	}{
		{0x1, 200, false}, {0x2, 1000, false}, {0x4, 1700, false},
		{0x4, 1000, true}, {0x8, 2000, true}, {0x20, 2000, true}, {0x80, 2000, true},
	} {
		readings, _ := mockMonitor(&mock.Device{
			GetCurrentClocksEventReasonsFunc: func() (uint64, nvml.Return) { return c.mask, nvml.SUCCESS },
			GetClockInfoFunc:                 func(nvml.ClockType) (uint32, nvml.Return) { return c.megahertz, nvml.SUCCESS },
			GetMaxClockInfoFunc:              func(nvml.ClockType) (uint32, nvml.Return) { return 2000, nvml.SUCCESS },
		}, "CurrentClocksEventReasons", "ClockInfo", "MaxClockInfo").State()
		if readings[0].GetThrottled() != c.want {
			t.Errorf("%+v reads %v", c, readings[0])
		}
	}
}

func TestADriverThatDoesNotStartIsNotCalledAgain(t *testing.T) {
	_, err := openLibrary(&mock.Interface{InitFunc: func() nvml.Return { return nvml.ERROR_DRIVER_NOT_LOADED }}, []string{"GPU-0"})
	if !errors.Is(err, ErrUnavailable) {
		t.Errorf("the error is %v", err)
	}
}
