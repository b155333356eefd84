package gpu

import batonv1 "github.com/baton/baton/proto/baton/v1"

// throttleBits are NVML's, without idleness. The harmful ones mean that something is wrong.
var throttleBits = []struct {
	bit     uint64
	name    string
	harmful bool
}{
	{0x2, "application_clocks", false},
	{powerCap, "power_cap", false},
	{0x8, "hardware_slowdown", true},
	{0x10, "sync_boost", false},
	{0x20, "software_thermal", true},
	{0x40, "hardware_thermal", true},
	{0x80, "power_brake", true},
	{0x100, "display_clock", false},
}

const (
	powerCap = 0x4
	// A busy GPU runs at its power cap, so that counts only below this part of the highest clock.
	cappedClock = 0.7
)

// ThrottleReasons lists every name that a reading can have.
func ThrottleReasons() (names []string) {
	for _, reason := range throttleBits {
		names = append(names, reason.name)
	}
	return names
}

// setThrottle needs the reading's clocks.
func setThrottle(g *batonv1.GPU, mask uint64) {
	throttled := mask&powerCap != 0 && g.SmClockHertz != nil && g.GetSmClockHertz() < cappedClock*g.GetMaxSmClockHertz()
	for _, reason := range throttleBits {
		if mask&reason.bit != 0 {
			g.ThrottleReasons, throttled = append(g.ThrottleReasons, reason.name), throttled || reason.harmful
		}
	}
	g.Throttled = &throttled
}
