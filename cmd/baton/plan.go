package main

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"

	"github.com/baton/baton/benchmarks/plan"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
)

type hardwareFlags struct {
	Model          string           `help:"@hardware.model" default:"llama-3.1-8b"`
	WeightBits     float64          `help:"Bits for each weight (default: the model's own)." placeholder:"N"`
	KVType         string           `name:"kv-type" help:"Type of the KV cache: f16 or q8_0; auto is f16." enum:"auto,f16,q8_0" default:"auto"`
	GPUType        []string         `name:"gpu-type" help:"GPUs to choose from (default: all; h100 with --gpu-count)." placeholder:"NAME"`
	PrefillGPUType []string         `name:"prefill-gpu-type" help:"In place of --gpu-type." placeholder:"NAME"`
	DecodeGPUType  []string         `name:"decode-gpu-type" help:"In place of --gpu-type." placeholder:"NAME"`
	GPUCount       *int             `name:"gpu-count" help:"@gpu-count" placeholder:"N"`
	TensorParallel []int            `help:"@tensor-parallel" placeholder:"N"`
	PrefillTP      []int            `name:"prefill-tensor-parallel" help:"In place of --tensor-parallel." placeholder:"N"`
	DecodeTP       []int            `name:"decode-tensor-parallel" help:"In place of --tensor-parallel." placeholder:"N"`
	Uncertainty    float64          `help:"@uncertainty" default:"0.15"`
	Link           *kvtransfer.Rate `help:"@link" placeholder:"SPEED"`
	Price          []string         `help:"@price" placeholder:"NAME=PRICE"`
	Catalogue      string           `help:"YAML file with your own GPUs, prices and models." placeholder:"FILE"`
	PrintCatalogue bool             `help:"Print the built-in catalogue, and exit."`
	Profile        string           `help:"@profile" placeholder:"FILE"`
}

type planCommand struct {
	Hardware hardwareFlags `embed:"" group:"Model and hardware"`
	Rate     *float64      `help:"Requests a second to plan for (default: the trace's)." placeholder:"RATE" group:"Workload"`
	Lengths  lengthFlags   `embed:"" group:"Workload"`
	Workload workloadFlags `embed:"" group:"Workload" set:"requests=two minutes of them and at least 2000"`
	Goal     goalFlags     `embed:"" group:"Objective"`
	Fleet    policy.Fleet  `help:"@fleet" placeholder:"P:D" group:"Output"`
	Split    route.Split   `help:"The gateway's --split, if it has prefill workers." enum:"auto,always,never" default:"auto" group:"Output"`
	Roles    route.Roles   `help:"Its --roles." enum:"elastic,fixed" default:"elastic" group:"Output"`
	Goodput  bool          `help:"With --fleet, find the goodputs and the break-even link too." group:"Output"`
	Out      string        `help:"@plan.out" placeholder:"DIR" group:"Output"`
	JSON     bool          `name:"json" help:"Print JSON." group:"Output"`
}

func (c *planCommand) Run(ctx context.Context, a app) error {
	h := c.Hardware
	if h.PrintCatalogue {
		_, err := fmt.Print(plan.Catalogue)
		return err
	}
	if h.KVType == "auto" {
		h.KVType = "f16"
	}
	spec, specErr := c.Workload.spec(c.Lengths)
	rate, rateErr := positiveOrUnset("--rate", c.Rate)
	gpuCount, countErr := positiveOrUnset("--gpu-count", h.GPUCount)
	if err := cmp.Or(specErr, rateErr, countErr); err != nil {
		return err
	}
	result, err := plan.Run(ctx, plan.Config{
		Model:                 h.Model,
		WeightBits:            h.WeightBits,
		KVType:                h.KVType,
		GPUs:                  h.GPUType,
		PrefillGPUs:           h.PrefillGPUType,
		DecodeGPUs:            h.DecodeGPUType,
		TensorParallel:        h.TensorParallel,
		PrefillTensorParallel: h.PrefillTP,
		DecodeTensorParallel:  h.DecodeTP,
		GPUCount:              gpuCount,
		Uncertainty:           h.Uncertainty,
		Catalogue:             h.Catalogue,
		Prices:                h.Price,
		Profile:               h.Profile,
		Link:                  h.Link,
		Workload:              spec,
		Rate:                  rate,
		Objective:             c.Goal.objective(),
		Fleet:                 c.Fleet,
		Split:                 c.Split,
		Roles:                 c.Roles,
		Goodput:               c.Goodput,
		CacheDir:              a.cacheDir,
		Out:                   c.Out,
	}, a.display)
	if result == nil {
		return err
	}
	err = cmp.Or(printResult(result, c.JSON), err)
	if c.Out != "" && err == nil {
		a.display.Say("\nThe report is " + filepath.Join(c.Out, "report.html"))
	}
	return err
}
