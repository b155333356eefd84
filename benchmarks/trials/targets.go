package main

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/baton/baton/benchmarks/internal/servers"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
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
