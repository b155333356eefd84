// Package gpu watches a worker's NVIDIA GPUs through NVML. It needs Linux and cgo; without
// them, or without a driver, there are no readings and everything else works.
package gpu

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// ErrUnavailable is wrapped by the errors that mean that NVML cannot be used at all.
var ErrUnavailable = errors.New("there is no GPU telemetry")

const (
	// sampleInterval must exceed the 100 ms that GPM needs between two samples.
	sampleInterval = time.Second
	// eventWait bounds each wait for an XID (the driver's error event), and so how long Run takes to stop.
	eventWait = 200 * time.Millisecond
	// maxXIDKinds bounds the distinct XIDs counted for one GPU, since each becomes a metric label.
	maxXIDKinds = 32
)

// applicationXIDs are caused by a program, and leave the GPU usable. Any other XID is fatal.
// NVIDIA's Kubernetes device plugin draws the same line.
var applicationXIDs = []uint32{13, 31, 43, 45, 68, 109}

// driver is NVML, opened on some devices.
type driver interface {
	// read returns a new reading of each device. If a device has fallen off the bus, lost is its UUID.
	read(now time.Time) (readings []*batonv1.GPU, lost string)
	// awaitXID waits for an error event, and may run concurrently with read. uuid is empty if the driver names no device.
	awaitXID(limit time.Duration) (uuid string, xid uint32, ok bool)
	close()
}

// Monitor keeps the latest readings of some GPUs. It is safe for concurrent use. A nil Monitor is valid and has no GPUs.
type Monitor struct {
	driver driver

	mu       sync.Mutex
	readings []*batonv1.GPU
	xids     map[string]map[uint32]int64 // counts by UUID and XID
	fault    string
}

// Check returns the reason why NVML cannot be used on this machine, or nil if it can.
func Check() error {
	d, err := openDriver(nil)
	if err == nil {
		d.close()
	}
	return err
}

// Open starts NVML and takes a first reading. Each device is a UUID or a PCI bus id; "all" alone means every visible GPU.
// The caller must call Run, which also closes NVML.
func Open(devices []string) (*Monitor, error) {
	d, err := openDriver(devices)
	if err != nil {
		return nil, err
	}
	return newMonitor(d), nil
}

func newMonitor(d driver) *Monitor {
	m := &Monitor{driver: d, xids: map[string]map[uint32]int64{}}
	m.sample(time.Now())
	return m
}

// Run samples the devices until ctx is done, and then closes NVML. It calls changed after each sample and each XID.
func (m *Monitor) Run(ctx context.Context, changed func()) {
	if m == nil {
		return
	}
	defer m.driver.close()
	var events sync.WaitGroup
	defer events.Wait()
	events.Go(func() {
		for ctx.Err() == nil {
			if uuid, xid, ok := m.driver.awaitXID(eventWait); ok {
				m.recordXID(uuid, xid)
				changed()
			}
		}
	})
	ticks := time.NewTicker(sampleInterval)
	defer ticks.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks.C:
			m.sample(time.Now())
			changed()
		}
	}
}

func (m *Monitor) sample(now time.Time) {
	readings, lost := m.driver.read(now)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.readings = readings
	if lost != "" && m.fault == "" {
		m.fault = lost + " has fallen off the bus"
	}
	m.attachXIDs()
}

func (m *Monitor) recordXID(uuid string, xid uint32) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, g := range m.readings {
		if uuid != "" && uuid != g.GetUuid() {
			continue
		}
		counts := maps.Clone(m.xids[g.GetUuid()])
		if counts == nil {
			counts = map[uint32]int64{}
		}
		if counts[xid] > 0 || len(counts) < maxXIDKinds {
			counts[xid]++
		}
		m.xids[g.GetUuid()] = counts
		if m.fault == "" && !slices.Contains(applicationXIDs, xid) {
			m.fault = fmt.Sprintf("%s had the fatal error XID %d", g.GetUuid(), xid)
		}
	}
	m.attachXIDs()
}

// attachXIDs puts the XID counts in the readings. It works on copies, because callers of State may still hold the old readings.
func (m *Monitor) attachXIDs() {
	m.readings = slices.Clone(m.readings)
	for i, g := range m.readings {
		m.readings[i] = proto.CloneOf(g)
		m.readings[i].Xids = m.xids[g.GetUuid()]
	}
}

// State returns the latest readings, which the caller must not change, and the first fatal fault, which is never cleared.
func (m *Monitor) State() (readings []*batonv1.GPU, fault string) {
	if m == nil {
		return nil, ""
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.readings, m.fault
}

// Sum adds up one field over the readings of all devices. It returns nil if there are no readings, or if any lacks the field.
func Sum(readings []*batonv1.GPU, of func(*batonv1.GPU) *float64) *float64 {
	if len(readings) == 0 {
		return nil
	}
	sum := 0.0
	for _, g := range readings {
		value := of(g)
		if value == nil {
			return nil
		}
		sum += *value
	}
	return &sum
}
