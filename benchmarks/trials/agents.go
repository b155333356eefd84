package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/telemetry/stats"
)

// agentWorkers is the size of both fleets. The split one has half of them in each role.
const agentWorkers = 4

func openAgentTrace(o options) (*workload.Source, error) {
	if o.agentsPath == "" {
		return nil, errors.New("give the traces of github.com/callanjfox/kv-cache-tester with -agents FOLDER, or choose other trials with -only")
	}
	source, err := workload.Open(workload.Spec{
		Trace: o.agentsPath, Requests: o.requests, Speed: o.speed, MaxOutput: o.maxOutput, Burst: 1, Seed: uint64(o.seed),
	})
	if err == nil && !source.HasConversations() {
		err = fmt.Errorf("-agents %s has no conversations", o.agentsPath)
	}
	return source, err
}

// agentsTrial replays agents' conversations through a split and a colocated fleet, whose caches hold half of the peak working set.
// A turn's time depends on the answers before it, so the working set is taken from a first replay with room for everything.
func agentsTrial(ctx context.Context, e *env) error {
	source, err := openAgentTrace(e.options)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "baton-agents")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	a := agentReplayer{env: e, source: source, turns: source.Generate(e.rate*e.speed, 0, 0)}
	promptTokens, allTokens, longest := 0, 0, 0
	for _, turn := range a.turns {
		promptTokens += turn.Input
		allTokens += turn.Input + turn.Output
		longest = max(longest, turn.Input+turn.Output)
	}
	// The context is raised to the longest turn, because a prompt that is cut to fit would add cache hits.
	a.profilePath = filepath.Join(dir, "long.yaml")
	if err := os.WriteFile(a.profilePath, fmt.Appendf(nil, "version: 1\nbase: %s\ncontext: %d\n", e.profile, longest), 0o600); err != nil {
		return err
	}

	unbounded, err := a.replay(ctx, "unbounded", agentWorkers/2, agentWorkers*allTokens)
	if err != nil {
		return err
	}
	workingSet := peakWorkingSet(unbounded.prompts)
	cacheTokens := workingSet / 2
	split, err := a.replay(ctx, "split", agentWorkers/2, cacheTokens)
	if err != nil {
		return err
	}
	colocated, err := a.replay(ctx, "colocated", 0, cacheTokens)
	if err != nil {
		return err
	}

	r := newReport("agents (simulated, %s, %d workers): %d turns, %d prompt tokens, at %g turns/s, seed %d and speed %g\n"+
		"Times are the profile's. A token's KV is %d bytes, so links cost far less than real ones.\n%s",
		e.profile, agentWorkers, len(a.turns), promptTokens, e.rate, e.seed, e.speed, simTokenBytes, strings.Join(source.Notes, "\n"))
	r.row("Peak working set", "%d tokens; split and colocated cache %d in all", workingSet, cacheTokens)
	for _, arm := range []agentReplay{unbounded, split, colocated} {
		arm.describe(r, e.speed)
		arm.addFigures(e.figures, e.speed)
	}
	e.figures.add("Tokens of cache, in millions", float64(cacheTokens)/1e6, 2)
	e.figures.add("p50 TTFT, split ÷ colocated", split.TTFT.P50/colocated.TTFT.P50, 2)
	e.figures.add("p90 TTFT, split ÷ colocated", split.TTFT.P90/colocated.TTFT.P90, 2)
	r.ratio("Hits, split ÷ ideal", split.CacheHits/split.idealHits, atLeast(0.9))
	r.ratio("p90 TTFT, split ÷ colocated", split.TTFT.P90/colocated.TTFT.P90, atMost(1))
	return r.print()
}

// agentReplayer sends the same turns to one fleet after another.
type agentReplayer struct {
	*env
	source      *workload.Source
	turns       []workload.Request
	profilePath string
}

// agentReplay is how one fleet did.
type agentReplay struct {
	name string
	score.Run
	host hostLoad
	// prompts are the turns in the order in which this fleet got them, in blocks.
	prompts []workload.Request
	// idealHits is the share of their tokens that one ideal cache of the fleet's size would have had.
	idealHits float64
}

// replay starts a fleet in which so many of the workers are for prefill, and whose stores together hold cacheTokens.
// It fails unless every turn is served.
func (a agentReplayer) replay(ctx context.Context, name string, prefillers, cacheTokens int) (agentReplay, error) {
	fmt.Fprintf(os.Stderr, "The %s fleet takes %s or more\n", name, a.turns[len(a.turns)-1].At.Round(time.Second))
	f, err := startFleet(ctx, a.baton, simFlags(a.profilePath, a.speed, agentWorkers,
		"--prefill", strconv.Itoa(prefillers), "--decode", strconv.Itoa(agentWorkers-prefillers),
		"--kv-store", simStoreBytes(cacheTokens/agentWorkers), "--speculate", "off"))
	if err != nil {
		return agentReplay{}, err
	}
	defer f.stop()
	target, err := load.GRPC(ctx, f.client, f.server.GRPC.String(), "", f.requestOptions(load.Completions))
	if err != nil {
		return agentReplay{}, err
	}
	r := agentReplay{name: name}
	r.host, err = measureHostLoad(ctx, func() (err error) {
		r.Run, err = sendAll(ctx, target, a.source, a.rate*a.speed, 0)
		return err
	})
	if err != nil {
		return r, fmt.Errorf("the %s fleet: %w", name, err)
	}
	for i, sample := range r.Samples {
		r.host.senders = append(r.host.senders, fromMilliseconds(sample.Late))
		r.prompts = append(r.prompts, workload.Request{At: fromMilliseconds(sample.Scheduled), Parts: inBlocks(a.turns[i].Parts)})
	}
	slices.SortStableFunc(r.prompts, func(a, b workload.Request) int { return cmp.Compare(a.At, b.At) })
	r.idealHits = float64(idealCacheHits(r.prompts, cacheTokens)) / float64(r.InputTokens)
	return r, nil
}

func (a agentReplay) describe(r report, speed float64) {
	r.row(a.name+": hits", "%.1f%%; one ideal shared cache %.1f%%; peak working set %d tokens",
		100*a.CacheHits, 100*a.idealHits, peakWorkingSet(a.prompts))
	r.row(a.name+": TTFT (ms)", "p50 %.0f, p90 %.0f, p99 %.0f", speed*a.TTFT.P50, speed*a.TTFT.P90, speed*a.TTFT.P99)
	var stages []string
	for _, name := range stats.StageNames {
		if stage := a.Stages[name]; stage != nil {
			stages = append(stages, fmt.Sprintf("%s %.0f", name, speed*stage.Mean))
		}
	}
	r.row(a.name+": its mean stages", "%s", strings.Join(stages, ", "))
	if a.TPOT != nil {
		r.row(a.name+": TPOT (ms)", "p50 %.1f, p90 %.1f", speed*a.TPOT.P50, speed*a.TPOT.P90)
	}
	r.row(a.name+": split", "%.1f%% of turns", 100**a.SplitShare)
	r.row(a.name+": this machine", "%s", a.host.describe(speed))
}

func (a agentReplay) addFigures(all *figures, speed float64) {
	all.add(a.name+": hits (%)", 100*a.CacheHits, 1)
	all.add(a.name+": hits ÷ ideal", a.CacheHits/a.idealHits, 2)
	all.add(a.name+": p50 TTFT (s)", speed*a.TTFT.P50/1000, 1)
	all.add(a.name+": p90 TTFT (s)", speed*a.TTFT.P90/1000, 1)
}

func fromMilliseconds(ms float64) time.Duration { return scale(time.Millisecond, ms) }
