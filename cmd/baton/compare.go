package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"strings"

	"github.com/baton/baton/benchmarks/compare"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/cmd/baton/internal/cluster"
	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
)

type armFlags struct {
	Arms      []string         `help:"Local arms: split, auto, chunked, unchunked, or none. The verdict is about the first." default:"split,chunked,unchunked"`
	Chunks    []settings.Chunk `help:"Chunk sizes of the chunked arm, whose best counts." default:"auto,64,256"`
	Switch    []string         `help:"One more arm: the first with one flag of 'up' changed, such as kv-type=q8_0." placeholder:"FLAG=VALUE" sep:"none"`
	Server    []string         `help:"One more arm: a running server, with an optional #model. Of the names NAME/A and NAME/B the best counts." placeholder:"NAME=URL" sep:"none"`
	Command   []string         `help:"One more arm: a server started for each run, on the port written {port}." placeholder:"NAME=COMMAND" sep:"none"`
	ServerKey []string         `help:"API key of such an arm." placeholder:"NAME=KEY" sep:"none"`
	Repeats   int              `help:"Times that everything is run, each with a seed of its own." default:"3"`
	Out       string           `help:"Folder for the results. Runs that it holds are not repeated." default:"baton-compare" placeholder:"DIR"`
	JSON      bool             `name:"json" help:"Print JSON."`
}

type sweepFlags struct {
	Fleet        []policy.Fleet     `help:"Prefill and decode workers. The colocated arms get their sum." default:"1:1" placeholder:"P:D"`
	Link         []kvtransfer.Rate  `help:"Caps on the KV link of the split arms, such as none,10Gbit." placeholder:"SPEED"`
	InputTokens  []workload.Lengths `help:"Prompt lengths: each 512, a range such as 128-2048, or a mix such as 64*3+1024 (default: 512)." placeholder:"LENGTHS"`
	OutputTokens []workload.Lengths `help:"Answer lengths, in the same form (default: the preset's or trace's, or 128)." placeholder:"LENGTHS"`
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
		found, err := c.Engine.readyEngine(ctx, a)
		if err != nil {
			return err
		}
		c.Engine.LlamaLib = found.Dir
		config.Local.Env = cluster.ChildEnvironment()
		config.Local.Split, config.Local.Colocated = c.upFlags(a, config.Objectives[0])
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
		Asking: c.Load.asking(""), Inputs: c.Sweep.InputTokens, Outputs: c.Sweep.OutputTokens, Fleets: c.Sweep.Fleet, Links: c.Sweep.Link,
		Repeats: c.Arms.Repeats, Arms: c.Arms.Arms, Switches: c.Arms.Switch, Servers: c.Arms.Server, Commands: c.Arms.Command, Keys: c.Arms.ServerKey, Out: c.Arms.Out,
	}
	for _, chunk := range c.Arms.Chunks {
		config.Chunks = append(config.Chunks, chunk.String())
	}
	if len(config.Links) == 0 {
		config.Links = []kvtransfer.Rate{c.Engine.KVLink}
	}
	var faults [3]error
	config.Workload, faults[0] = c.Workload.spec(lengthFlags{})
	config.Schedule, faults[1] = c.Load.schedule()
	_, faults[2] = c.Engine.check()
	if err := cmp.Or(faults[:]...); err != nil {
		return config, err
	}
	return config, compare.Check(config)
}

// upFlags are equal for all arms in KV type, speculation and scheduling, and give them the same cores and GPUs.
func (c *compareCommand) upFlags(a app, o score.Objective) (split, colocated []string) {
	// Left to choose, each role would take the type that suits it.
	if c.Engine.KVType == "auto" {
		c.Engine.KVType = "f16"
	}
	common := append(c.Engine.args(), "--cache-dir="+a.cacheDir, "--log-level=warn", "--drain-timeout=0s",
		"--interactive-ttft="+o.Class().TTFT.String(), "--interactive-itl="+o.Class().ITL.String())
	both := c.DecodeRole
	both.Cores, both.GPUs = union(c.PrefillRole.Cores, both.Cores), union(c.PrefillRole.GPUs, both.GPUs)
	return slices.Concat(common, c.PrefillRole.upArgs(roles.Prefill), c.DecodeRole.upArgs(roles.Decode)), slices.Concat(common, both.upArgs(roles.Decode))
}

// union is nil, which leaves the choice open, unless both are given.
func union[L ~[]int](a, b L) L {
	if a == nil || b == nil {
		return nil
	}
	return append(L{}, slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))...)
}

func (f roleFlags) upArgs(role string) (args []string) {
	for _, arg := range f.args() {
		if f.GPUs != nil || !strings.HasPrefix(arg, "--gpus=") {
			args = append(args, "--"+role+arg[1:])
		}
	}
	return args
}
