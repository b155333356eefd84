package main

import (
	"fmt"
	"time"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/policy"
)

// classFlags set each request class's latency objectives.
type classFlags struct {
	DefaultClass policy.Class   `help:"@default-class" enum:"realtime,interactive,batch" default:"interactive"`
	Realtime     objectiveFlags `kong:"embed,prefix='realtime-',group='The realtime class',set='ttft=200ms',set='itl=50ms'"`
	Interactive  objectiveFlags `kong:"embed,prefix='interactive-',group='The interactive class',set='ttft=1s',set='itl=100ms'"`
	Batch        objectiveFlags `kong:"embed,prefix='batch-',group='The batch class',set='ttft=10m',set='itl=0s'"`
}

type objectiveFlags struct {
	TTFT   time.Duration `name:"ttft" help:"Objective for the p95 time to the first token." default:"${ttft}"`
	ITL    time.Duration `name:"itl" help:"Objective for the p95 gap between tokens; 0 is none." default:"${itl}"`
	OnMiss policy.OnMiss `help:"@on-miss" enum:"serve,refuse,fallback" default:"serve"`
}

func (f classFlags) setClasses(c *gateway.Config) error {
	const longest = 24 * time.Hour
	c.DefaultClass = f.DefaultClass
	c.Objectives = policy.Objectives{}
	for i, o := range []objectiveFlags{f.Realtime, f.Interactive, f.Batch} {
		class := policy.Classes()[i]
		switch {
		case o.TTFT <= 0 || o.ITL < 0 || max(o.TTFT, o.ITL) > longest:
			return fmt.Errorf("--%[1]s-ttft must be above 0 and --%[1]s-itl 0 or more, each up to 24h", class)
		case o.OnMiss == policy.Fallback && len(c.Fallbacks) == 0:
			return fmt.Errorf("--%s-on-miss fallback needs a --fallback", class)
		}
		c.Objectives[class] = policy.Objective(o)
	}
	return nil
}
