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

// ErrUnavailable is the cause when NVML cannot be used at all.
var ErrUnavailable = errors.New("there is no GPU telemetry")

const (
	// interval is above the 100 ms that GPM needs between two samples.
	interval = time.Second
	// eventWait is how long stopping can take.
	eventWait = 200 * time.Millisecond
	// maxXIDKinds bounds a metric's labels.
	maxXIDKinds = 32
)

// applicationXIDs are a program's fault, and leave the GPU usable. NVIDIA's Kubernetes plugin makes the same choice.
var applicationXIDs = []uint32{13, 31, 43, 45, 68, 109}

// driver is NVML, opened on some devices.
type driver interface {
	// read returns a new reading of each device, and the UUID of one that is lost.
	read(now time.Time) (readings []*batonv1.GPU, lost string)
	// awaitXID can be called beside read. Its uuid is empty if the driver does not say which device it was.
	awaitXID(limit time.Duration) (uuid string, xid uint32, ok bool)
	close()
}

// Monitor is safe for concurrent use. A nil Monitor has no GPUs.
type Monitor struct {
	driver driver

	mu       sync.Mutex
	readings []*batonv1.GPU
	xids     map[string]map[uint32]int64
	fault    string
}

// Check says why NVML cannot be used here.
func Check() error {
	d, err := openDriver(nil)
	if err == nil {
		d.close()
	}
	return err
}

// Open takes devices by UUID or PCI bus id, or "all" alone, and reads them once. The monitor must be run.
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

// Run reads the devices until ctx is done, and then closes NVML. It calls changed after every reading and error.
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
				m.noteXID(uuid, xid)
				changed()
			}
		}
	})
	ticks := time.NewTicker(interval)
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
	m.showXIDs()
}

func (m *Monitor) noteXID(uuid string, xid uint32) {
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
	m.showXIDs()
}

// showXIDs copies the readings, which others may hold.
func (m *Monitor) showXIDs() {
	m.readings = slices.Clone(m.readings)
	for i, g := range m.readings {
		m.readings[i] = proto.CloneOf(g)
		m.readings[i].Xids = m.xids[g.GetUuid()]
	}
}

// State returns the latest readings, which must not be changed, and the first fatal fault, which lasts.
func (m *Monitor) State() (readings []*batonv1.GPU, fault string) {
	if m == nil {
		return nil, ""
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.readings, m.fault
}

// Sum adds up one reading of all devices. It is nil if there are none, or if any lacks it.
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
