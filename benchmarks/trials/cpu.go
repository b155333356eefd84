package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v4/process"

	"github.com/baton/baton/benchmarks/internal/servers"
	"github.com/baton/baton/benchmarks/internal/wait"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/services/host/supervisor"
)

func cpuSeconds(ctx context.Context, p *process.Process) (float64, error) {
	times, err := p.TimesWithContext(ctx)
	if err != nil {
		return 0, err
	}
	return times.User + times.System, nil
}

// cpuDuring returns the seconds of CPU time that a process used while work ran.
func cpuDuring(ctx context.Context, p *process.Process, work func() error) (float64, error) {
	before, err := cpuSeconds(ctx, p)
	if err == nil {
		err = work()
	}
	after, afterErr := cpuSeconds(ctx, p)
	return after - before, cmp.Or(err, afterErr)
}

// relayTrial compares the gateway's CPU time for a token with another router's. That router is put in front of the gateway,
// so that both pass on the same tokens at the same time.
func relayTrial(ctx context.Context, e *env) error {
	if e.router == "" {
		fmt.Println("\nrelay: NOT RUN, since no -router is given")
		return nil
	}
	paced, err := writePacedProfile(e.baton.Dir, 10*time.Millisecond)
	if err != nil {
		return err
	}
	r := newReport("relay (simulated): CPU for each token, of the gateway and of a router in front of it; 64 clients, 256 tokens in and out")
	for _, trial := range []struct {
		name, profile string
		requests      int
	}{{"Instant steps", "instant", 1024}, {"Steps of 10 ms", paced, 128}} {
		ours, theirs, err := relayOn(ctx, e, trial.profile, loadShape{input: 256, output: 256, requests: trial.requests, clients: 64})
		if err != nil {
			return err
		}
		r.rounds(trial.name+": gateway (µs)", ours)
		r.rounds(trial.name+": router (µs)", theirs)
		r.ratios(trial.name+": gateway ÷ router", ours, theirs, atMost(1))
	}
	return r.print()
}

// relayOn returns each round's microseconds of CPU time for a token, in the gateway and in the router.
func relayOn(ctx context.Context, e *env, profile string, shape loadShape) (ours, theirs []float64, _ error) {
	const rounds = 3
	f, err := startFleet(ctx, e.baton, simFlags(profile, 1, 1, "--speculate", "off", "--roles", "fixed"))
	if err != nil {
		return nil, nil, err
	}
	defer f.stop()
	words, err := supervisor.SplitCommand(strings.ReplaceAll(e.router, "{url}", f.server.URL()))
	if err != nil || len(words) == 0 {
		return nil, nil, fmt.Errorf("-router %q is no command", e.router)
	}
	server, err := servers.Outside("the router", words).Start(ctx)
	if err != nil {
		return nil, nil, err
	}
	defer server.Stop()
	target, err := load.OpenAI(ctx, server.BaseURL(), "", f.requestOptions(load.Chat))
	if err != nil {
		return nil, nil, err
	}
	defer target.Close()
	gateway, gatewayErr := f.gatewayProcess(ctx)
	router, routerErr := childOtherThan(ctx, gateway)
	// A router answers /health before it has found its backend, so it is given time for that.
	if err := cmp.Or(gatewayErr, routerErr, wait.Sleep(ctx, 10*settleTime)); err != nil {
		return nil, nil, err
	}
	for range rounds * e.repeats {
		var routerSeconds float64
		gatewaySeconds, err := cpuDuring(ctx, gateway, func() (err error) {
			routerSeconds, err = cpuDuring(ctx, router, func() error {
				_, err := shape.sendTo(ctx, target)
				return err
			})
			return err
		})
		if err != nil {
			return nil, nil, err
		}
		tokens := float64(shape.requests * shape.output)
		ours = append(ours, 1e6*gatewaySeconds/tokens)
		theirs = append(theirs, 1e6*routerSeconds/tokens)
	}
	return ours, theirs, nil
}

func childOtherThan(ctx context.Context, known *process.Process) (*process.Process, error) {
	children, err := (&process.Process{Pid: int32(os.Getpid())}).ChildrenWithContext(ctx)
	children = slices.DeleteFunc(children, func(p *process.Process) bool { return known != nil && p.Pid == known.Pid })
	if err != nil || len(children) != 1 {
		return nil, fmt.Errorf("find the router among %d processes: %w", len(children), err)
	}
	return children[0], nil
}

// scalingTrial measures the gateway's CPU for a request, by the size of the fleet and of the prompt.
func scalingTrial(ctx context.Context, e *env) error {
	const rounds = 5
	arms, err := startFleets(ctx, e.baton, instantFlags(5, "--split", "always"), instantFlags(50, "--split", "always"))
	if err != nil {
		return err
	}
	defer arms.stop()
	cost := func(f *fleet, shape loadShape) (microseconds float64, _ error) {
		target, targetErr := load.GRPC(ctx, f.client, "", "", f.requestOptions(load.Completions))
		gateway, gatewayErr := f.gatewayProcess(ctx)
		if err := cmp.Or(targetErr, gatewayErr); err != nil {
			return 0, err
		}
		seconds, err := cpuDuring(ctx, gateway, func() error {
			_, err := shape.sendTo(ctx, target)
			return err
		})
		return 1e6 * seconds / float64(shape.requests), err
	}
	r := newReport("scaling (simulated, instant steps): the gateway's CPU for a split request over gRPC, its broker included")
	var costs [2][]float64
	// The first round opens the connections, and is left out of the figures.
	for round := range 1 + rounds*e.repeats {
		err := arms.visitInTurn(round, func(arm int, f *fleet) error {
			each, err := cost(f, loadShape{input: 512, output: 128, requests: 2000, clients: 32})
			costs[arm] = append(costs[arm], each)
			return err
		})
		if err != nil {
			return err
		}
	}
	r.rounds("10 workers, 512 + 128 tokens (µs)", costs[0][1:])
	r.rounds("100 workers (µs)", costs[1][1:])
	r.ratios("100 ÷ 10", costs[1][1:], costs[0][1:], atMost(1.15))
	arms[1].stop()
	for _, input := range []int{1000, 8000, 32_000, 128_000} {
		each, err := cost(arms[0], loadShape{input: input, output: 1, requests: min(2000, 12_800_000/input), clients: 4})
		if err != nil {
			return err
		}
		r.row(fmt.Sprintf("%d tokens in (µs)", input), "%.0f, or %.3f for each token", each, each/float64(input))
	}
	return r.print()
}
