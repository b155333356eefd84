package main

import (
	"context"
	"errors"
	"strings"

	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
)

// loadShape is a load of equal requests: an open loop at the rate if that is set, or else a closed loop of so many clients.
type loadShape struct {
	input, output, requests, clients int
	rate                             float64
}

// sendTo fails unless every request is served.
func (s loadShape) sendTo(ctx context.Context, target *load.Target) (score.Run, error) {
	source, err := workload.Open(workload.Spec{Input: workload.Fixed(s.input), Output: workload.Fixed(s.output), Requests: s.requests})
	if err != nil {
		return score.Run{}, err
	}
	return sendAll(ctx, target, source, s.rate, s.clients)
}

// sendAll makes one run as `baton bench` does, and fails unless every request is served.
func sendAll(ctx context.Context, target *load.Target, source *workload.Source, rate float64, clients int) (score.Run, error) {
	schedule := load.Schedule{Concurrency: clients, Objectives: []score.Objective{{}}, TimeoutSeconds: requestTimeout.Seconds()}
	run, err := schedule.Run(ctx, target, source, load.RunOptions{Rate: rate})
	if err == nil && run.Errors > 0 {
		err = errors.New(strings.Join(load.Warnings(run), "; "))
	}
	return run, err
}

// forEachAPI starts a fleet, and calls use with a target for its gRPC API and then with one for its OpenAI API.
func forEachAPI(ctx context.Context, e *env, flags []string, use func(f *fleet, api string, target *load.Target) error) error {
	f, err := startFleet(ctx, e.baton, flags)
	if err != nil {
		return err
	}
	defer f.stop()
	overGRPC, err := load.GRPC(ctx, f.client, f.server.GRPC.String(), "", f.requestOptions(load.Completions))
	if err != nil {
		return err
	}
	overHTTP, err := load.OpenAI(ctx, f.server.BaseURL(), "", f.requestOptions(load.Completions))
	if err != nil {
		return err
	}
	defer overHTTP.Close()
	if err := use(f, "gRPC", overGRPC); err != nil {
		return err
	}
	return use(f, "OpenAI", overHTTP)
}
