package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/baton/baton/benchmarks/compare"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/cmd/baton/internal/cluster"
	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/models"
	"github.com/baton/baton/services/policy"
)

type armFlags struct {
	Arms      []string         `help:"@arms" default:"split,chunked,unchunked"`
	Chunks    []settings.Chunk `help:"Chunk sizes of the chunked arm, whose best counts." default:"auto,64,256"`
	Switch    []string         `help:"@switch" placeholder:"FLAG=VALUE" sep:"none"`
	Server    []string         `help:"@server" placeholder:"NAME=URL" sep:"none"`
	Command   []string         `help:"@arm.command" placeholder:"NAME=COMMAND" sep:"none"`
	ServerKey []string         `help:"API key of such an arm." placeholder:"NAME=KEY" sep:"none"`
	Repeats   int              `help:"Times that everything is run, each with a seed of its own." default:"3"`
	Out       string           `help:"Folder for the results. Runs that it holds are not repeated." default:"baton-compare" placeholder:"DIR"`
	JSON      bool             `name:"json" help:"Print JSON."`
}

type sweepFlags struct {
	Fleet        []policy.Fleet     `help:"Prefill and decode workers of the split arms." default:"1:1" placeholder:"P:D"`
	Link         []kvtransfer.Rate  `help:"Caps on the KV link of the split arms, such as none,10Gbit." placeholder:"SPEED"`
	InputTokens  []workload.Lengths `help:"@sweep.input-tokens" placeholder:"LENGTHS"`
	OutputTokens []workload.Lengths `help:"Answer lengths, in the same form (default: the preset's or trace's, or 128)." placeholder:"LENGTHS"`

	ColocatedWorkers    *int   `help:"@colocated-workers" placeholder:"N"`
	ColocatedSimProfile string `help:"In place of --sim-profile, for the colocated arms." placeholder:"PROFILE"`
}

type compareCommand struct {
	Arms        armFlags      `embed:"" group:"Arms"`
	Sweep       sweepFlags    `embed:"" group:"Sweep"`
	Workload    workloadFlags `embed:"" group:"Workload" set:"requests=50"`
	Load        loadFlags     `embed:"" group:"Load"`
	Engine      engineFlags   `embed:"" group:"Local arms"`
	PrefillRole roleFlags     `embed:"" prefix:"prefill-" group:"Prefill workers"`
	DecodeRole  roleFlags     `embed:"" prefix:"decode-" group:"Decode workers"`
}

func (c *compareCommand) Run(ctx context.Context, a app) error {
	config, err := c.config()
	if err != nil {
		return err
	}
	config.Local.Path, err = os.Executable()
	if err != nil {
		return err
	}
	if slices.ContainsFunc(c.Arms.Arms, func(arm string) bool { return arm != "none" }) {
		if err := c.Engine.fetchModel(ctx, a); err != nil {
			return err
		}
		found, err := c.Engine.fetchLibrary(ctx, a)
		if err != nil {
			return err
		}
		c.Engine = c.Engine.withLibrary(found.Dir)
		config.Local.OneDevice = !c.Engine.simulated() && c.gpuCount(len(found.GPUs)) <= 1
		config.Local.Env = cluster.ChildEnvironment()
		config.Local.Split, config.Local.Colocated = c.upArgs(a, config.Objectives[0])
		if err := c.sizeColocatedArms(ctx, a, &config.Local); err != nil {
			return err
		}
	}
	result, err := compare.Run(ctx, config, a.display)
	if result != nil {
		err = errors.Join(err, printResult(result, c.Arms.JSON))
		a.display.Say("\nThe report, tables, figures and profile are in " + c.Arms.Out)
	}
	return err
}

func (c *compareCommand) config() (compare.Config, error) {
	config := compare.Config{
		RequestOptions: c.Load.asking(""),
		Inputs:         c.Sweep.InputTokens,
		Outputs:        c.Sweep.OutputTokens,
		Fleets:         c.Sweep.Fleet,
		Links:          c.Sweep.Link,
		Repeats:        c.Arms.Repeats,
		Arms:           c.Arms.Arms,
		Switches:       c.Arms.Switch,
		Servers:        c.Arms.Server,
		Commands:       c.Arms.Command,
		Keys:           c.Arms.ServerKey,
		Out:            c.Arms.Out,
	}
	for _, chunk := range c.Arms.Chunks {
		config.Chunks = append(config.Chunks, chunk.String())
	}
	if len(config.Links) == 0 {
		config.Links = []kvtransfer.Rate{c.Engine.KVLink}
	}
	var workloadErr, scheduleErr error
	config.Workload, workloadErr = c.Workload.spec(lengthFlags{})
	config.Schedule, scheduleErr = c.Load.schedule()
	_, engineErr := c.Engine.check()
	_, workersErr := positiveOrUnset("--colocated-workers", c.Sweep.ColocatedWorkers)
	if err := cmp.Or(workloadErr, scheduleErr, engineErr, workersErr); err != nil {
		return config, err
	}
	if c.Sweep.ColocatedSimProfile != "" && !c.Engine.simulated() {
		return config, errors.New("--colocated-sim-profile needs --engine sim")
	}
	return config, compare.Check(config)
}

// colocatedEngine returns the engine's flags for the colocated arms.
func (c *compareCommand) colocatedEngine() engineFlags {
	engine := c.Engine
	if c.Sweep.ColocatedSimProfile != "" {
		engine.SimProfile = c.Sweep.ColocatedSimProfile
		engine.Model = models.Default
	}
	return engine
}

// sizeColocatedArms decides how many workers the colocated arms have. Simulated workers can differ in their number of GPUs,
// so there the arms get as many workers as have the split fleet's GPUs.
func (c *compareCommand) sizeColocatedArms(ctx context.Context, a app, local *compare.Local) error {
	if c.Engine.simulated() {
		split, splitErr := c.Engine.simProfile(ctx, a)
		colocated, colocatedErr := c.colocatedEngine().simProfile(ctx, a)
		if err := cmp.Or(splitErr, colocatedErr); err != nil {
			return err
		}
		if split.Model != colocated.Model {
			return fmt.Errorf("the split arms would simulate %s, and the colocated ones %s; give profiles of one model",
				split.Model, colocated.Model)
		}
		local.Digest = split.Digest() + colocated.Digest()
		prefillGPUs, decodeGPUs := split.GPUs()
		_, colocatedGPUs := colocated.GPUs()
		local.ColocatedWorkers = func(f policy.Fleet) int { return max(1, (f.Prefill*prefillGPUs+f.Decode*decodeGPUs)/colocatedGPUs) }
	}
	if given := c.Sweep.ColocatedWorkers; given != nil {
		local.ColocatedWorkers = func(policy.Fleet) int { return *given }
	}
	return nil
}

// upArgs returns the arguments of `baton up` for the split arms and for the colocated arms.
// All arms get the same KV type, speculation and objectives, and the same cores and GPUs in total.
func (c *compareCommand) upArgs(a app, objective score.Objective) (split, colocated []string) {
	up := defaults[upCommand]()
	up.engineFlags = c.Engine
	// With auto, each role would choose the KV type that suits it, and the arms would differ in more than the split.
	if up.KVType == "auto" {
		up.KVType = "f16"
	}
	up.DrainTimeout = 0
	up.Interactive.TTFT = objective.Class().TTFT
	up.Interactive.ITL = objective.Class().ITL
	up.DecodeRole = c.DecodeRole
	global := argsOf(globalFlags{CacheDir: a.cacheDir, LogLevel: "warn", LogFormat: "text"})

	splitUp := up
	splitUp.PrefillRole = c.PrefillRole
	colocatedUp := up
	colocatedUp.engineFlags = c.colocatedEngine()
	colocatedUp.KVType = up.KVType
	colocatedUp.DecodeRole.Cores = union(c.PrefillRole.Cores, c.DecodeRole.Cores)
	colocatedUp.DecodeRole.GPUs = union(c.PrefillRole.GPUs, c.DecodeRole.GPUs)
	return append(argsOf(splitUp), global...), append(argsOf(colocatedUp), global...)
}

// gpuCount returns how many of the machine's GPUs the local arms use.
func (c *compareCommand) gpuCount(all int) int {
	if chosen := union(c.PrefillRole.GPUs, c.DecodeRole.GPUs); chosen != nil {
		return len(chosen)
	}
	return all
}

// union joins two lists of cores or GPUs. If either is nil, which leaves the choice to `up`, so is the result.
func union[L ~[]int](a, b L) L {
	if a == nil || b == nil {
		return nil
	}
	return append(L{}, slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))...)
}
