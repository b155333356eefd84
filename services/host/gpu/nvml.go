//go:build linux && cgo

package gpu

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// library is an initialized NVML.
type library struct {
	nvml.Interface
	devices []*device
	// events is nil if no device can report XIDs.
	events nvml.EventSet
}

// BuiltIn reports whether this build can use NVML.
const BuiltIn = true

func openDriver(ids []string) (driver, error) { return openLibrary(nvml.New(), ids) }

func openLibrary(api nvml.Interface, ids []string) (driver, error) {
	result := api.Init()
	switch result {
	case nvml.SUCCESS:
	case nvml.ERROR_LIBRARY_NOT_FOUND:
		return nil, fmt.Errorf("%w: NVIDIA's driver (libnvidia-ml.so.1) is not installed", ErrUnavailable)
	default:
		return nil, fmt.Errorf("%w: NVML does not start (%w); check nvidia-smi", ErrUnavailable, result)
	}
	l := &library{Interface: api}
	if slices.Equal(ids, []string{"all"}) {
		ids = l.visible()
		if len(ids) == 0 {
			l.close()
			return nil, errors.New("NVML shows no GPU; check nvidia-smi")
		}
	}
	for _, id := range ids {
		if err := l.add(id); err != nil {
			l.close()
			return nil, err
		}
	}
	return l, nil
}

// visible returns the UUIDs of the GPUs that this process can see. In a container, those are the GPUs assigned to it.
func (l *library) visible() (uuids []string) {
	count, _ := l.DeviceGetCount()
	for index := range count {
		if handle, result := l.DeviceGetHandleByIndex(index); result == nvml.SUCCESS {
			if uuid, result := handle.GetUUID(); result == nvml.SUCCESS {
				uuids = append(uuids, uuid)
			}
		}
	}
	return uuids
}

// has reports whether the driver exports all of the functions, named without their "nvml" prefix.
// Check before any call that an old driver may lack, because calling a missing function ends the process.
func (l *library) has(functions ...string) bool {
	return !slices.ContainsFunc(functions, func(name string) bool { return l.Extensions().LookupSymbol("nvml"+name) != nil })
}

func (l *library) add(id string) error {
	find := l.DeviceGetHandleByUUID
	if strings.Contains(id, ":") {
		find = l.DeviceGetHandleByPciBusId
	}
	handle, result := find(id)
	uuid := ""
	if result == nvml.SUCCESS {
		uuid, result = handle.GetUUID()
	}
	if result != nvml.SUCCESS {
		return fmt.Errorf("NVML has no GPU %q (%w); `nvidia-smi -L` lists the UUIDs", id, result)
	}
	if !slices.ContainsFunc(l.devices, func(d *device) bool { return d.static.GetUuid() == uuid }) {
		l.devices = append(l.devices, newDevice(l, handle, uuid))
		l.subscribeToXIDs(handle)
	}
	return nil
}

// subscribeToXIDs does nothing if the driver or the device cannot report XIDs.
func (l *library) subscribeToXIDs(handle nvml.Device) {
	if !l.has("DeviceGetSupportedEventTypes", "EventSetCreate", "DeviceRegisterEvents", "EventSetFree") {
		return
	}
	if kinds, result := handle.GetSupportedEventTypes(); result != nvml.SUCCESS || kinds&nvml.EventTypeXidCriticalError == 0 {
		return
	}
	if l.events == nil {
		events, result := l.EventSetCreate()
		if result != nvml.SUCCESS {
			return
		}
		l.events = events
	}
	// A device that refuses the subscription is treated like a device that does not support XIDs.
	_ = handle.RegisterEvents(nvml.EventTypeXidCriticalError, l.events)
}

func (l *library) read(now time.Time) (readings []*batonv1.GPU, lost string) {
	for _, d := range l.devices {
		readings = append(readings, d.read(now))
		if d.lost {
			lost = d.static.GetUuid()
		}
	}
	return readings, lost
}

func (l *library) awaitXID(limit time.Duration) (uuid string, xid uint32, ok bool) {
	var event nvml.EventData
	result := nvml.ERROR_NOT_SUPPORTED
	if l.events != nil {
		event, result = l.events.Wait(uint32(limit.Milliseconds()))
	}
	if result != nvml.SUCCESS && result != nvml.ERROR_TIMEOUT {
		// The wait failed at once and would fail again, so sleep to keep the caller's loop from spinning.
		time.Sleep(limit)
	}
	if result != nvml.SUCCESS || event.EventType != nvml.EventTypeXidCriticalError {
		return "", 0, false
	}
	// The device is found by its handle, since a failed GPU may no longer report its UUID.
	if i := slices.IndexFunc(l.devices, func(d *device) bool { return d.Device == event.Device }); i >= 0 {
		uuid = l.devices[i].static.GetUuid()
	}
	return uuid, uint32(event.EventData), true
}

func (l *library) close() {
	for _, d := range l.devices {
		d.gpm.free()
	}
	if l.events != nil {
		_ = l.events.Free()
	}
	_ = l.Shutdown()
}
