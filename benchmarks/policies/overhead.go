package main

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/baton/baton/benchmarks/internal/scripted"

	"github.com/google/shlex"
	"github.com/shirou/gopsutil/v4/process"

	"github.com/baton/baton/benchmarks/internal/servers"
	"github.com/baton/baton/benchmarks/internal/spread"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/stats"
)

// batch is a load of one shape: an open loop, or else a closed one.
type batch struct {
	input, output, requests, clients int
	rate                             float64
}

// sendTo fails unless every request is served.
func (s batch) sendTo(ctx context.Context, target *load.Target) (score.Run, error) {
	source, err := workload.Open(workload.Spec{Input: workload.Fixed(s.input), Output: workload.Fixed(s.output), Requests: s.requests})
	if err != nil {
		return score.Run{}, err
	}
	schedule := load.Schedule{Concurrency: s.clients, Objectives: []score.Objective{{}}, TimeoutSeconds: requestLimit.Seconds()}
	run, err := schedule.Send(ctx, target, source, load.Turn{Rate: s.rate})
	if err == nil && run.Errors > 0 {
		err = fmt.Errorf("%s", strings.Join(load.Warnings(run), "; "))
	}
	return run, err
}

func (f *fleet) asking(api string) load.Asking {
	return load.Asking{Model: f.workers[0].GetModel(), API: api, IgnoreEOS: true, Vocabulary: int(f.workers[0].GetVocabularySize())}
}

func openAI(ctx context.Context, server *servers.Server, a load.Asking) (*load.Target, error) {
	return load.OpenAI(ctx, &url.URL{Scheme: "http", Host: server.HTTP.String(), Path: "/v1"}, "", a)
}

// front is a way in to a fleet.
type front struct {
	name string
	*load.Target
}

func (f *fleet) fronts(ctx context.Context) ([]front, error) {
	overGRPC, grpcErr := load.GRPC(ctx, f.client, f.server.GRPC.String(), "", f.asking(load.Completions))
	overHTTP, httpErr := openAI(ctx, f.server, f.asking(load.Completions))
	return []front{{"gRPC", overGRPC}, {"OpenAI", overHTTP}}, cmp.Or(grpcErr, httpErr)
}

// withFronts runs a fleet for as long as use takes.
func (b *bench) withFronts(ctx context.Context, flags []string, use func(*fleet, front) error) error {
	f, err := b.up(ctx, flags)
	if err != nil {
		return err
	}
	defer f.stop()
	fronts, err := f.fronts(ctx)
	for _, through := range fronts {
		if err == nil {
			err = use(f, through)
			through.Close()
		}
	}
	return err
}

func instant(workers int, more ...string) []string {
	return simFlags("instant", 1, workers, append([]string{"--speculate", "off"}, more...)...)
}

// pacedProfile writes a profile whose steps take a time, whatever their size.
func (b *bench) pacedProfile(step time.Duration) (string, error) {
	path := filepath.Join(b.baton.Dir, "paced.yaml")
	return path, os.WriteFile(path, fmt.Appendf(nil, "version: 1\nbase: instant\ndecode: {call_seconds: %g, slots: 4096, kv_tokens: 8000000, batch: 32768}\n", step.Seconds()), 0o600)
}

// added measures the whole TTFT of an engine that takes no time.
func (b *bench) added(ctx context.Context) error {
	shape := batch{input: 512, output: 4, requests: 500 * b.repeats, rate: 100}
	r := newReport("added (simulated, instant steps): the client's TTFT for %d prompts of %d tokens, %g a second", shape.requests, shape.input, shape.rate)
	server := scripted.Start(scripted.Script{})
	defer server.Close()
	target, err := load.OpenAI(ctx, server.Base(), "", load.Asking{API: load.Completions})
	if err != nil {
		return err
	}
	defer target.Close()
	direct, err := shape.sendTo(ctx, target)
	if err != nil {
		return err
	}
	r.row("A server that answers at once", "p50 %.2f ms, p99 %.2f ms", direct.TTFT.P50, direct.TTFT.P99)
	for _, split := range []string{"never", "always"} {
		if err := b.withFronts(ctx, instant(1, "--split", split), func(_ *fleet, through front) error {
			run, err := shape.sendTo(ctx, through.Target)
			if err == nil {
				more := run.TTFT.P50 - direct.TTFT.P50
				r.row("--split "+split+", "+through.name, "p50 %.2f ms, p99 %.2f ms; %.2f ms more at p50  %s", run.TTFT.P50, run.TTFT.P99, more, atMost(2).judge(more))
			}
			return err
		}); err != nil {
			return err
		}
	}
	return r.print()
}

// streams keeps many open at once, with steps slow enough for that.
func (b *bench) streams(ctx context.Context) error {
	const step, count = time.Second, 10_000
	shape := batch{input: 256, output: 32, requests: count, rate: 500}
	profile, err := b.pacedProfile(step)
	if err != nil {
		return err
	}
	r := newReport("streams (simulated, a token a second): %d prompts of %d tokens", count, shape.input)
	err = b.withFronts(ctx, simFlags(profile, 1, 4, "--speculate", "off", "--split", "always"), func(f *fleet, through front) error {
		gateway, err := f.gateway(ctx)
		if err != nil {
			return err
		}
		var peak uint64
		stop := every(ctx, 100*time.Millisecond, func() {
			if memory, err := gateway.MemoryInfoWithContext(ctx); err == nil {
				peak = max(peak, memory.RSS)
			}
		})
		run, err := shape.sendTo(ctx, through.Target)
		if stop(); err != nil {
			return err
		}
		// Those that had not ended when the last had its first token.
		var allBegun float64
		for _, s := range run.Samples {
			allBegun = max(allBegun, s.Scheduled+s.TTFT)
		}
		open := len(slices.DeleteFunc(run.Samples, func(s score.Sample) bool { return s.Scheduled+s.Total < allBegun }))
		r.row(through.name, "%d open at once; the gateway's peak memory is %.0f MB  %s", open, float64(peak)/1e6, atMost(1000).judge(float64(peak)/1e6))
		return nil
	})
	return cmp.Or(err, r.print())
}

// every calls do until stop, which waits for it.
func every(ctx context.Context, pause time.Duration, do func()) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		for sleep(ctx, pause) == nil {
			do()
		}
	}()
	return func() {
		cancel()
		<-ended
	}
}

func cpuSeconds(ctx context.Context, p *process.Process) (float64, error) {
	times, err := p.TimesWithContext(ctx)
	if err != nil {
		return 0, err
	}
	return times.User + times.System, nil
}

// cpuDuring returns the seconds that a process used during work.
func cpuDuring(ctx context.Context, p *process.Process, work func() error) (float64, error) {
	before, err := cpuSeconds(ctx, p)
	if err == nil {
		err = work()
	}
	after, afterErr := cpuSeconds(ctx, p)
	return after - before, cmp.Or(err, afterErr)
}

// relay puts a router in front of the gateway, so that both pass on the very same tokens at the same time.
func (b *bench) relay(ctx context.Context) error {
	if b.router == "" {
		fmt.Println("\nrelay: NOT RUN, since no -router is given")
		return nil
	}
	paced, err := b.pacedProfile(10 * time.Millisecond)
	if err != nil {
		return err
	}
	r := newReport("relay (simulated): CPU for each token, of the gateway and of a router in front of it; 64 clients, 256 tokens in and out")
	for _, trial := range []struct {
		name, profile string
		requests      int
	}{{"Instant steps", "instant", 1024}, {"Steps of 10 ms", paced, 128}} {
		ours, theirs, err := b.relayOn(ctx, trial.profile, batch{input: 256, output: 256, requests: trial.requests, clients: 64})
		if err != nil {
			return err
		}
		r.rounds(trial.name+": gateway (µs)", ours)
		r.rounds(trial.name+": router (µs)", theirs)
		r.ratios(trial.name+": gateway ÷ router", ours, theirs, atMost(1))
	}
	return r.print()
}

func (b *bench) relayOn(ctx context.Context, profile string, shape batch) (ours, theirs []float64, _ error) {
	const rounds = 3
	f, err := b.up(ctx, simFlags(profile, 1, 1, "--speculate", "off"))
	if err != nil {
		return nil, nil, err
	}
	defer f.stop()
	words, err := shlex.Split(strings.ReplaceAll(b.router, "{url}", f.server.URL()))
	if err != nil || len(words) == 0 {
		return nil, nil, fmt.Errorf("-router %q is no command", b.router)
	}
	server, err := servers.Outside("the router", words).Start(ctx)
	if err != nil {
		return nil, nil, err
	}
	defer server.Stop()
	target, err := openAI(ctx, server, f.asking(load.Chat))
	if err != nil {
		return nil, nil, err
	}
	defer target.Close()
	gateway, gatewayErr := f.gateway(ctx)
	router, routerErr := childOtherThan(ctx, gateway)
	// A router answers /health before it has found its worker.
	if err := cmp.Or(gatewayErr, routerErr, sleep(ctx, 10*settle)); err != nil {
		return nil, nil, err
	}
	for range rounds * b.repeats {
		var routers float64
		gateways, err := cpuDuring(ctx, gateway, func() (err error) {
			routers, err = cpuDuring(ctx, router, func() error {
				_, err := shape.sendTo(ctx, target)
				return err
			})
			return err
		})
		if err != nil {
			return nil, nil, err
		}
		tokens := float64(shape.requests * shape.output)
		ours, theirs = append(ours, 1e6*gateways/tokens), append(theirs, 1e6*routers/tokens)
	}
	return ours, theirs, nil
}

func childOtherThan(ctx context.Context, known *process.Process) (*process.Process, error) {
	children, err := (&process.Process{Pid: int32(os.Getpid())}).ChildrenWithContext(ctx)
	if children = slices.DeleteFunc(children, func(p *process.Process) bool { return known != nil && p.Pid == known.Pid }); err != nil || len(children) != 1 {
		return nil, fmt.Errorf("find the router among %d processes: %w", len(children), err)
	}
	return children[0], nil
}

// scaling measures the gateway's CPU for a request, by the size of the fleet and of the prompt.
func (b *bench) scaling(ctx context.Context) error {
	const rounds = 5
	arms, err := b.upEach(ctx, instant(5, "--split", "always"), instant(50, "--split", "always"))
	if err != nil {
		return err
	}
	defer arms.stop()
	cost := func(f *fleet, shape batch) (microseconds float64, _ error) {
		target, targetErr := load.GRPC(ctx, f.client, "", "", f.asking(load.Completions))
		gateway, err := f.gateway(ctx)
		if err = cmp.Or(targetErr, err); err != nil {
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
	// The first round opens the connections.
	for round := range 1 + rounds*b.repeats {
		if err := arms.inTurn(round, func(arm int, f *fleet) error {
			each, err := cost(f, batch{input: 512, output: 128, requests: 2000, clients: 32})
			costs[arm] = append(costs[arm], each)
			return err
		}); err != nil {
			return err
		}
	}
	r.rounds("10 workers, 512 + 128 tokens (µs)", costs[0][1:])
	r.rounds("100 workers (µs)", costs[1][1:])
	r.row("100 ÷ 10", "%s  target: flat", spread.Summary(spread.Ratios(costs[1][1:], costs[0][1:]), 2))
	arms[1].stop()
	for _, input := range []int{1000, 8000, 32_000, 128_000} {
		each, err := cost(arms[0], batch{input: input, output: 1, requests: min(2000, 12_800_000/input), clients: 4})
		if err != nil {
			return err
		}
		r.row(fmt.Sprintf("%d tokens in (µs)", input), "%.0f, or %.3f for each token", each, each/float64(input))
	}
	return r.print()
}

// hidden measures how much of a hand-off comes after prefill.
func (b *bench) hidden(ctx context.Context) error {
	const rounds, tokens = 5, 1024
	r := newReport("hidden: the transfer stage of a lone prompt of %d tokens to %s", tokens, b.model)
	for _, kvType := range []string{"f16", "auto"} {
		f, err := b.up(ctx, b.realFlags("--split", "always", "--kv-type", kvType))
		if err != nil {
			return err
		}
		var transfers, ttfts []float64
		for i := 0; i < rounds*b.repeats && err == nil; i++ {
			var got reply
			got, err = f.alone(ctx, words(seeded(i, 0), tokens), 1)
			transfers, ttfts = append(transfers, got.record.GetStagesMs().GetTransfer()), append(ttfts, stats.Milliseconds(got.first))
		}
		if f.stop(); err != nil {
			return err
		}
		r.rounds("--kv-type "+kvType+": transfer (ms)", transfers)
		r.ratios("--kv-type "+kvType+": that ÷ TTFT", transfers, ttfts, atMost(0.01))
	}
	return r.print()
}
