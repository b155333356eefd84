// Package compare runs one seeded workload through several ways of serving on the same hardware, and says which wins.
package compare

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
)

const (
	maxRepeats, maxPoints = 100, 1000
	// One request at a time would leave the arms nothing to differ in.
	usualConcurrency = 4
)

// Config is an experiment. Its lists are swept, each against the others.
type Config struct {
	load.Schedule
	Asking   load.Asking        `json:"asking"`
	Workload workload.Spec      `json:"workload"`
	Inputs   []workload.Lengths `json:"input_tokens,omitempty"`
	Outputs  []workload.Lengths `json:"output_tokens,omitempty"`
	Fleets   []policy.Fleet     `json:"fleets"`
	Links    []kvtransfer.Rate  `json:"kv_links,omitempty"`
	Repeats  int                `json:"repeats"`

	// Arms are kinds of local Baton, and Chunks the sizes that the chunked one is tried at.
	Arms   []string `json:"arms"`
	Chunks []string `json:"chunks"`
	// Switches are FLAG=VALUE. Each makes an arm that differs from the first in that alone.
	Switches []string `json:"switches,omitempty"`
	// Servers are NAME=URL, Commands NAME=COMMAND, and Keys NAME=KEY.
	Servers, Commands, Keys []string `json:"-"`
	Local                   Local    `json:"-"`
	Out                     string   `json:"-"`
}

// Local is how `baton up` is run.
type Local struct {
	Path string
	Env  []string
	// Split has the flags of a fleet with both roles, and Colocated those that give one role the same hardware.
	Split, Colocated []string
}

// Setting is one place in the sweep.
type Setting struct {
	Fleet  policy.Fleet     `json:"fleet"`
	Link   kvtransfer.Rate  `json:"kv_link"`
	Input  workload.Lengths `json:"input_tokens,omitzero"`
	Output workload.Lengths `json:"output_tokens,omitzero"`
}

// axes name the values of a Setting.
var axes = []string{"fleet", "kv_link", "input_lengths", "output_lengths"}

func (s Setting) values() []string {
	return []string{s.Fleet.String(), s.Link.String(), s.Input.String(), s.Output.String()}
}

// point is a setting with what is measured there.
type point struct {
	Setting
	source *workload.Source
	arms   []*arm
}

func orZero[T any](list []T) []T {
	if len(list) == 0 {
		return make([]T, 1)
	}
	return list
}

func (c Config) check() error {
	outside, local := len(c.Servers)+len(c.Commands) > 0, slices.ContainsFunc(c.Arms, func(arm string) bool { return arm != "none" })
	switch {
	case c.Repeats < 1 || c.Repeats > maxRepeats:
		return fmt.Errorf("--repeats must be 1 to %d", maxRepeats)
	case len(c.Fleets)*len(orZero(c.Links))*len(orZero(c.Inputs))*len(orZero(c.Outputs)) > maxPoints:
		return fmt.Errorf("the sweep has more than %d settings; shorten its lists", maxPoints)
	case len(c.Fleets) == 0 || slices.ContainsFunc(c.Fleets, func(f policy.Fleet) bool { return f.Prefill == 0 }):
		return errors.New("--fleet needs a prefill worker, as in 1:1; the colocated arms get all its workers")
	case outside && len(c.Fleets) > 1 || !local && slices.Max(orZero(c.Links)) > 0:
		return errors.New("--fleet and --link change only local arms; give a --server for each running fleet")
	}
	return c.Check()
}

// points also settles the default load.
func (c *Config) points() (points []*point, err error) {
	if err := c.check(); err != nil {
		return nil, err
	}
	for _, input := range orZero(c.Inputs) {
		for _, output := range orZero(c.Outputs) {
			spec := c.Workload
			spec.Input, spec.Output = input, output
			source, err := workload.Open(spec)
			if err != nil {
				return nil, err
			}
			for _, fleet := range c.Fleets {
				for _, link := range orZero(c.Links) {
					points = append(points, &point{Setting: Setting{fleet, link, source.Input, source.Output}, source: source})
				}
			}
		}
	}
	for _, p := range points {
		var fault error
		p.arms, fault = c.arms(p.Setting)
		err = cmp.Or(err, fault)
		if err == nil && p.arms[0].Flags == nil {
			p.Fleet = policy.Fleet{}
		}
	}
	if len(c.Rates) == 0 && !c.Search && !points[0].source.Timed() {
		c.Concurrency = cmp.Or(c.Concurrency, usualConcurrency)
	}
	return points, err
}
