// Trials measures what Baton's cache, router, schedulers and speculation achieve, and what Baton itself costs, beside their targets.
//
//	go run ./benchmarks/trials -trace FILE -agents FOLDER
//	go run ./benchmarks/trials -only prefix,turns
//
// Some trials run the real model on this machine. The others run the sim engine, and their reports say "simulated".
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/baton/baton/benchmarks/internal/servers"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/models"
)

type options struct {
	only, model, profile string
	repeats              int

	prefillBatch int

	tracePath           string
	speed               float64
	requests, maxOutput int

	agentsPath string
	rate       float64
	seed       int

	arm               time.Duration
	pace, utilization float64

	draft     string
	agreement float64

	router string
}

func parseOptions() (o options) {
	flag.StringVar(&o.only, "only", "", "run only these trials, with commas between them: "+strings.Join(trialNames(), ", "))
	flag.StringVar(&o.model, "model", models.Default, "the real model, as for baton --model")
	flag.StringVar(&o.profile, "profile", "h100-8b", "trace, agents, split: the sim profile; the loads are sized for the default")
	flag.IntVar(&o.repeats, "repeats", 1, "multiplies a trial's rounds; a trial without rounds runs so many times, and gives the range")
	flag.IntVar(&o.prefillBatch, "prefill-batch", 0, "overtake: tokens in a chunk (default: Baton's)")
	flag.StringVar(&o.tracePath, "trace", "", "trace: a Mooncake JSONL `file`")
	flag.Float64Var(&o.speed, "speed", 10, "trace, agents: how many times as fast as recorded it runs")
	flag.IntVar(&o.requests, "requests", 0, "trace, agents: only the first so many requests (default: all)")
	flag.IntVar(&o.maxOutput, "max-output", 0, "trace, agents: a cap on each answer's tokens (default: none)")
	flag.StringVar(&o.agentsPath, "agents", "", "agents: a `folder` of coding agents' conversations")
	flag.Float64Var(&o.rate, "rate", 0.5, "agents: turns a second, in the profile's time")
	flag.IntVar(&o.seed, "seed", 1, "agents, split, overload: the first run's seed for the arrivals")
	flag.DurationVar(&o.arm, "arm", 10*time.Second, "split, floods, real-floods, shares: wall time for each arm")
	flag.Float64Var(&o.pace, "pace", 1, "split: multiplies each load's sim speed; lower it if this machine falls behind")
	flag.Float64Var(&o.utilization, "utilization", 0.9, "split: the open loop's rate, as a share of the better fixed mode's throughput")
	flag.StringVar(&o.draft, "draft", "", "speculation: a real draft `model`, for one more arm")
	flag.Float64Var(&o.agreement, "agreement", 0.7, "speculation: the assumed share of tokens that the simulated draft gets right")
	flag.StringVar(&o.router, "router", "", "relay: the `command` of a router to compare with, which listens on {port} and relays to {url}")
	flag.Parse()
	return o
}

func (o options) check() error {
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("%q is no flag; choose trials with -only", flag.Arg(0))
	case o.repeats < 1 || o.arm <= 0 || !(o.speed > 0 && o.rate > 0 && o.pace > 0 && o.utilization > 0):
		return errors.New("-repeats, -arm, -speed, -rate, -pace and -utilization must be above 0")
	case o.requests < 0 || o.maxOutput < 0 || o.prefillBatch < 0:
		return errors.New("-requests, -max-output and -prefill-batch cannot be negative")
	case !(o.agreement >= 0 && o.agreement <= 1):
		return errors.New("-agreement must be 0 to 1")
	}
	return nil
}

// realFlags are those of a fleet that runs the real model.
func (o options) realFlags(more ...string) []string {
	return append([]string{"--model", o.model}, more...)
}

// env is what the trials share: the options, the binary under test and the recorded traces.
type env struct {
	options
	baton servers.Baton
	trace []workload.Request
	// figures collects the results of a repeated trial.
	figures *figures
}

type trial struct {
	name string
	run  func(context.Context, *env) error
}

var trials = []trial{
	{"prefix", prefixTrial},
	{"turns", turnsTrial},
	{"overtake", overtakeTrial},
	{"ahead", aheadTrial},
	{"predict", predictTrial},
	{"trace", repeated(traceTrial)},
	{"agents", repeated(agentsTrial)},
	{"split", repeated(splitTrial)},
	{"speculation", speculationTrial},
	{"telemetry", telemetryTrial},
	{"failover", failoverTrial},
	{"migration", migrationTrial},
	{"weights", repeated(weightsTrial)},
	{"overload", repeated(overloadTrial)},
	{"floods", repeated(simFloodsTrial)},
	{"real-floods", repeated(realFloodsTrial)},
	{"shares", repeated(sharesTrial)},
	{"scripted", repeated(scriptedTrial)},
	{"added", repeated(addedTrial)},
	{"streams", repeated(streamsTrial)},
	{"relay", relayTrial},
	{"scaling", scalingTrial},
	{"transfer", transferTrial},
	{"hidden", hiddenTrial},
}

func trialNames() (names []string) {
	for _, t := range trials {
		names = append(names, t.name)
	}
	return names
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, parseOptions())
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "trials:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options) (err error) {
	if err := o.check(); err != nil {
		return err
	}
	chosen := trialNames()
	if o.only != "" {
		chosen = strings.Split(o.only, ",")
	}
	for _, name := range chosen {
		if !slices.Contains(trialNames(), name) {
			return fmt.Errorf("there is no trial %q; choose from %s", name, strings.Join(trialNames(), ", "))
		}
	}
	e := &env{options: o}
	// The traces are read first, so that a fault in them shows before the other trials have taken their minutes.
	if slices.Contains(chosen, "trace") {
		e.trace, err = readTrace(o)
		if err != nil {
			return err
		}
	}
	if slices.Contains(chosen, "agents") {
		if _, err := openAgentTrace(o); err != nil {
			return err
		}
	}
	e.baton, err = servers.Build(ctx)
	if err != nil {
		return err
	}
	defer e.baton.Remove()
	for _, t := range trials {
		if !slices.Contains(chosen, t.name) {
			continue
		}
		fmt.Fprintln(os.Stderr, "Running", t.name)
		if err := t.run(ctx, e); err != nil {
			return fmt.Errorf("%s: %w", t.name, err)
		}
	}
	return nil
}
