// Package plan predicts whether splitting prefill from decode pays: for the best use of some GPUs, for the cheapest fleet that serves
// a rate, or for one given fleet.
//
// It estimates each worker's speed (hardware.go, estimate.go), and simulates candidate fleets (design.go, evaluate.go). planner.go
// searches them for the most goodput (layouts.go) or the least cost (search.go), and adds what limits each (limit.go) and the intervals
// (ranges.go). The result (result.go) becomes a report (page.go), Helm values, and an experiment that checks it (experiment.go).
package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/term/progress"
)

const (
	defaultLink       kvtransfer.Rate = 100 * giga / 8
	maxTensorParallel                 = 64
	maxUncertainty                    = 0.5
	// defaultGPU is the GPU type where there can be only one, and none is given.
	defaultGPU = "h100"
)

// Config says what to plan for.
type Config struct {
	Model      string  `json:"-"`
	WeightBits float64 `json:"-"`
	KVType     string  `json:"-"`
	// GPUs are the GPU types to choose from, for each role that has no list of its own. Without any, the whole catalogue is searched.
	GPUs        []string `json:"gpu_types,omitempty"`
	PrefillGPUs []string `json:"prefill_gpu_types,omitempty"`
	DecodeGPUs  []string `json:"decode_gpu_types,omitempty"`
	// TensorParallel are the numbers of GPUs that a worker of a split fleet may have, for each role that has no list of its own.
	TensorParallel        []int    `json:"tensor_parallel,omitempty"`
	PrefillTensorParallel []int    `json:"prefill_tensor_parallel,omitempty"`
	DecodeTensorParallel  []int    `json:"decode_tensor_parallel,omitempty"`
	Catalogue             string   `json:"catalogue,omitempty"`
	Prices                []string `json:"prices,omitempty"`
	Profile               string   `json:"profile,omitempty"`
	// Link is the speed of each worker's KV link. If it is nil, the profile's measured speed or defaultLink is used.
	Link *kvtransfer.Rate `json:"-"`

	Workload workload.Spec `json:"-"`
	// Rate is in requests a second. It may be 0 for a trace with timestamps, and with a GPUCount.
	Rate      float64         `json:"rate"`
	Objective score.Objective `json:"objective"`
	// GPUCount, if set, asks for the fleet with the most goodput on so many GPUs, instead of the cheapest fleet for the rate.
	GPUCount int `json:"gpu_count,omitempty"`
	// Uncertainty is the share by which the times of prefill and decode may be off. At 0, predictions have no intervals.
	Uncertainty float64 `json:"uncertainty,omitempty"`
	// Fleet, if it has workers, is evaluated instead of searching for one.
	Fleet policy.Fleet `json:"fleet,omitzero"`
	// Split and Roles are the gateway's settings in a fleet with prefill workers. They are by default always and fixed.
	Split route.Split `json:"split,omitempty"`
	Roles route.Roles `json:"roles,omitempty"`
	// Goodput asks for the given Fleet's goodput and break-even link too. A search always finds them.
	Goodput bool `json:"-"`

	CacheDir, Out string `json:"-"`
}

func (c Config) check() error {
	switch {
	case c.Objective == score.Objective{}:
		return errors.New("a plan needs an objective; give --ttft, --tpot or --worst-gap")
	case slices.ContainsFunc(c.workerSizes(), func(n int) bool { return n < 1 || n > maxTensorParallel }):
		return fmt.Errorf("--tensor-parallel must be 1 to %d", maxTensorParallel)
	case c.WeightBits != 0 && !(c.WeightBits >= 1 && c.WeightBits <= 32):
		return errors.New("--weight-bits must be 1 to 32")
	case c.Fleet.Decode > 0 && c.Profile == "" && !c.hasOneMachinePerRole():
		return errors.New("--fleet needs one GPU type for each role, as in --gpu-type h100, and at most one --tensor-parallel")
	case !(c.Uncertainty >= 0 && c.Uncertainty <= maxUncertainty):
		return fmt.Errorf("--uncertainty is a share, and must be 0 to %g", maxUncertainty)
	case c.GPUCount < 0 || c.GPUCount > policy.MaxFleet:
		return fmt.Errorf("--gpu-count must be 1 to %d", policy.MaxFleet)
	case c.GPUCount > 0 && c.Fleet.Decode > 0:
		return errors.New("--gpu-count searches for a fleet, and --fleet judges one; leave one out")
	case c.GPUCount > 0 && (len(c.GPUs) > 1 || len(c.PrefillGPUs)+len(c.DecodeGPUs) > 0):
		return errors.New("--gpu-count needs one --gpu-type for both roles; judge a fleet of two types with --fleet")
	case c.Rate != 0:
		return cmp.Or(workload.CheckRate(c.Rate), c.Objective.Check())
	}
	return c.Objective.Check()
}

func (c Config) hasOneMachinePerRole() bool {
	hasOne := func(types []string, sizes []int) bool {
		return len(firstNonEmpty(types, c.GPUs)) == 1 && len(firstNonEmpty(sizes, c.TensorParallel)) <= 1
	}
	return hasOne(c.DecodeGPUs, c.DecodeTensorParallel) && (hasOne(c.PrefillGPUs, c.PrefillTensorParallel) || c.Fleet.Prefill == 0)
}

// workerSizes returns every number of GPUs that was given for a worker.
func (c Config) workerSizes() []int {
	return slices.Concat(c.TensorParallel, c.PrefillTensorParallel, c.DecodeTensorParallel)
}

// mayBeSplit reports whether the plan has a split fleet, which a colocated one is then compared with.
func (c Config) mayBeSplit() bool {
	return c.Fleet.Prefill > 0 || c.Fleet.Decode == 0 && c.Split != route.Never
}

func (c Config) findsGoodput() bool { return c.Goodput || c.Fleet.Decode == 0 }

// Run makes the prediction, and writes its files to c.Out if that is set.
func Run(ctx context.Context, c Config, display progress.Display) (*Result, error) {
	p, err := newPlanner(ctx, c, display)
	if err != nil {
		return nil, err
	}
	p.eval.progress = display.Count("Simulating", -1, "runs")
	result, err := p.plan(ctx)
	p.eval.progress.End()
	if err := cmp.Or(p.eval.err, err); err != nil {
		return nil, err
	}
	return result, result.save(report.Folder(c.Out))
}
