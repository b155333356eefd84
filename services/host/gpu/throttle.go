package gpu

import batonv1 "github.com/baton/baton/proto/baton/v1"

// throttleBits are NVML's reasons for lowered clocks, except for an idle GPU. A harmful reason means that something is wrong.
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
	// A busy GPU normally runs at its power cap. The cap counts as throttling only when the SM clock falls below this share of its maximum.
	cappedClockRatio = 0.7
)

// ThrottleReasons lists every name that can appear among a reading's throttle reasons.
func ThrottleReasons() (names []string) {
	for _, reason := range throttleBits {
		names = append(names, reason.name)
	}
	return names
}

// setThrottle fills in a reading's throttle fields from NVML's bit mask. The reading's clocks must be set already.
func setThrottle(g *batonv1.GPU, mask uint64) {
	throttled := mask&powerCap != 0 && g.SmClockHertz != nil && g.GetSmClockHertz() < cappedClockRatio*g.GetMaxSmClockHertz()
	for _, reason := range throttleBits {
		if mask&reason.bit != 0 {
			g.ThrottleReasons = append(g.ThrottleReasons, reason.name)
			throttled = throttled || reason.harmful
		}
	}
	g.Throttled = &throttled
}
