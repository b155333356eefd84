// Package compare runs one seeded workload through several ways of serving on the same hardware, and says which wins.
//
// Each way of serving is an arm (arms.go). An experiment sweeps fleets, links and lengths, and each combination of them is a
// setting (experiment.go). At every setting the arms are run in turn, and each run is kept in a file so that the experiment can
// resume (run.go). The runs become findings with verdicts (finding.go), and then a report (result.go).
package compare

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
)

const (
	maxRepeats  = 100
	maxSettings = 1000
	// defaultConcurrency is above 1, because with one request at a time the arms would hardly differ.
	defaultConcurrency = 4
)

// Config is an experiment. It sweeps every combination of Inputs, Outputs, Fleets and Links.
type Config struct {
	load.Schedule
	RequestOptions load.RequestOptions `json:"asking"`
	Workload       workload.Spec       `json:"workload"`
	Inputs         []workload.Lengths  `json:"input_tokens,omitempty"`
	Outputs        []workload.Lengths  `json:"output_tokens,omitempty"`
	Fleets         []policy.Fleet      `json:"fleets"`
	Links          []kvtransfer.Rate   `json:"kv_links,omitempty"`
	Repeats        int                 `json:"repeats"`

	// Arms are the kinds of local Baton to run, and Chunks the chunk sizes that the kind "chunked" is tried at.
	Arms   []string `json:"arms"`
	Chunks []string `json:"chunks"`
	// Switches are FLAG=VALUE. Each makes an arm that differs from the first arm only in that flag.
	Switches []string `json:"switches,omitempty"`
	// Servers are NAME=URL, Commands NAME=COMMAND, and Keys NAME=KEY. They are not stored, because they may hold secrets.
	Servers, Commands, Keys []string `json:"-"`
	Local                   Local    `json:"-"`
	Out                     string   `json:"-"`
}

// Local says how `baton up` is run for the local arms.
type Local struct {
	Path string
	Env  []string
	// Split has the flags for a fleet with both roles. Colocated has the flags that give decode workers all of the same hardware.
	Split, Colocated []string
	// ColocatedWorkers, if set, returns how many colocated workers have the hardware of a fleet. By default, they are as many as it has.
	ColocatedWorkers func(policy.Fleet) int
	// Digest identifies the content of the sim profiles that the flags name, so that a run is measured again if one has changed.
	Digest string
	// OneDevice is set if that hardware is the CPU or a single GPU.
	OneDevice bool
}

// Check reports a fault in the experiment. It starts and downloads nothing.
func Check(c Config) error {
	_, err := c.points()
	return err
}

func (c Config) checkRanges() error {
	hasOutsideArms := len(c.Servers)+len(c.Commands) > 0
	hasLocalArms := slices.ContainsFunc(c.Arms, func(arm string) bool { return arm != "none" })
	switch {
	case c.Repeats < 1 || c.Repeats > maxRepeats:
		return fmt.Errorf("--repeats must be 1 to %d", maxRepeats)
	case len(c.Fleets)*len(orZero(c.Links))*len(orZero(c.Inputs))*len(orZero(c.Outputs)) > maxSettings:
		return fmt.Errorf("the sweep has more than %d settings; shorten its lists", maxSettings)
	case len(c.Fleets) == 0 || slices.ContainsFunc(c.Fleets, func(f policy.Fleet) bool { return f.Prefill == 0 }):
		return errors.New("--fleet needs a prefill worker, as in 1:1; the colocated arms get all its workers")
	case hasOutsideArms && len(c.Fleets) > 1 || !hasLocalArms && slices.Max(orZero(c.Links)) > 0:
		return errors.New("--fleet and --link change only local arms; give a --server for each running fleet")
	}
	return c.Check()
}

// points checks the experiment, and returns a point for each setting of the sweep.
func (c Config) points() (points []*point, err error) {
	if err := c.checkRanges(); err != nil {
		return nil, err
	}
	for _, input := range orZero(c.Inputs) {
		for _, output := range orZero(c.Outputs) {
			spec := c.Workload
			spec.Input = input
			spec.Output = output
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
		p.arms, err = armsFor(c, p.Setting)
		if err != nil {
			return nil, err
		}
		// Local arms come first, so there are none here, and the fleet describes no arm.
		if !p.arms[0].isLocal() {
			p.Fleet = policy.Fleet{}
		}
	}
	return points, nil
}

// withDefaultLoad chooses a closed loop if neither the settings nor a trace's timestamps give a load.
func (c Config) withDefaultLoad(source *workload.Source) Config {
	if len(c.Rates) == 0 && !c.Search && !source.Timed() {
		c.Concurrency = cmp.Or(c.Concurrency, defaultConcurrency)
	}
	return c
}

// orZero turns an empty list into a list of one zero value, so that a sweep still passes through it once.
func orZero[T any](list []T) []T {
	if len(list) == 0 {
		return make([]T, 1)
	}
	return list
}

// Setting is one combination of the sweep.
type Setting struct {
	Fleet  policy.Fleet     `json:"fleet"`
	Link   kvtransfer.Rate  `json:"kv_link"`
	Input  workload.Lengths `json:"input_tokens,omitzero"`
	Output workload.Lengths `json:"output_tokens,omitzero"`
}

// axes are the names of what Setting.values returns.
var axes = []string{"fleet", "kv_link", "input_lengths", "output_lengths"}

func (s Setting) values() []string {
	return []string{s.Fleet.String(), s.Link.String(), s.Input.String(), s.Output.String()}
}

func (s Setting) describe() string {
	parts := []string{"fleet " + s.Fleet.String()}
	if s.Fleet.Decode == 0 {
		parts[0] = "outside servers"
	}
	if s.Link > 0 {
		parts = append(parts, s.Link.String()+" link")
	}
	if !s.Input.IsZero() {
		parts = append(parts, s.Input.String()+" in")
	}
	if !s.Output.IsZero() {
		parts = append(parts, s.Output.String()+" out")
	}
	return strings.Join(parts, ", ")
}

// point is a setting, with the workload and the arms that are measured at it.
type point struct {
	Setting
	source *workload.Source
	arms   []*arm
}
