package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v4/process"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/baton/baton/benchmarks/internal/servers"
	"github.com/baton/baton/benchmarks/internal/wait"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	// settle lets cache and load reports arrive, and the threads of the server measured before stop spinning.
	settle    = 500 * time.Millisecond
	idleLimit = 2 * time.Minute

	// simTokenBytes keeps a GPU fleet's KV within one small machine's memory and time.
	simTokenBytes = 16

	// The objectives of the interactive class, in the profile's time.
	ttftObjective = time.Second
	itlObjective  = 100 * time.Millisecond
)

// fleet is a running `baton up`.
type fleet struct {
	server  *servers.Server
	conn    *grpc.ClientConn
	client  batonv1.InferenceServiceClient
	workers []*batonv1.Worker
}

func (b *bench) up(ctx context.Context, flags []string) (f *fleet, err error) {
	f = new(fleet)
	f.server, err = b.baton.Up(flags...).Start(ctx)
	if err != nil {
		return nil, err
	}
	// With windows that grow, gRPC answers each token with a ping.
	f.conn, err = grpc.NewClient("passthrough:///"+f.server.GRPC.String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithNoProxy(), grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(16<<20))
	if err != nil {
		f.server.Stop()
		return nil, err
	}
	f.client = batonv1.NewInferenceServiceClient(f.conn)
	f.workers, err = f.listWorkers(ctx)
	if err != nil {
		f.stop()
		return nil, err
	}
	return f, nil
}

func (f *fleet) stop() {
	_ = f.conn.Close()
	f.server.Stop()
}

// fleets are the arms of one comparison. They run side by side, and one works at a time.
type fleets []*fleet

func (b *bench) upEach(ctx context.Context, flags ...[]string) (all fleets, err error) {
	for _, one := range flags {
		f, err := b.up(ctx, one)
		if err != nil {
			all.stop()
			return nil, err
		}
		all = append(all, f)
	}
	return all, nil
}

func (all fleets) stop() {
	for _, f := range all {
		f.stop()
	}
}

// inTurn visits every arm, beginning with another in each round.
func (all fleets) inTurn(round int, visit func(arm int, f *fleet) error) error {
	for turn := range all {
		arm := (turn + round) % len(all)
		if err := visit(arm, all[arm]); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) realFlags(more ...string) []string {
	return append([]string{"--model", b.model}, more...)
}

// simFlags shorten the objectives as much as the steps.
func simFlags(profile string, speed float64, workers int, more ...string) []string {
	return append([]string{
		"--engine", "sim", "--sim-profile", profile, "--sim-speed", fmt.Sprint(speed), "--sim-token-bytes", strconv.Itoa(simTokenBytes),
		"--prefill", strconv.Itoa(workers), "--decode", strconv.Itoa(workers),
		"--interactive-ttft", scale(ttftObjective, 1/speed).String(), "--interactive-itl", scale(itlObjective, 1/speed).String(),
	}, more...)
}

func scale(d time.Duration, by float64) time.Duration { return time.Duration(float64(d) * by) }

func (f *fleet) listWorkers(ctx context.Context) ([]*batonv1.Worker, error) {
	ctx, cancel := context.WithTimeout(ctx, requestLimit)
	defer cancel()
	list, err := f.client.ListWorkers(ctx, &batonv1.ListWorkersRequest{})
	if err != nil {
		return nil, fmt.Errorf("list the workers: %w", err)
	}
	return list.GetWorkers(), nil
}

func (f *fleet) gateway(ctx context.Context) (*process.Process, error) {
	return (&process.Process{Pid: f.workers[0].GetPid()}).ParentWithContext(ctx)
}

func (f *fleet) placements() string {
	var parts []string
	for _, w := range f.workers {
		parts = append(parts, w.GetRole()+" on "+w.GetPlacement())
	}
	slices.Sort(parts)
	return strings.Join(parts, "; ")
}

// awaitIdle returns when every worker is there and reports no work.
func (f *fleet) awaitIdle(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, idleLimit, fmt.Errorf("the workers are still busy %s after the last request", idleLimit))
	defer cancel()
	for {
		if err := wait.Sleep(ctx, settle); err != nil {
			return err
		}
		workers, err := f.listWorkers(ctx)
		busy := func(w *batonv1.Worker) bool {
			return w.GetLoad().GetWaiting()+w.GetLoad().GetRunning() > 0 || w.GetDraining() != ""
		}
		if err != nil || len(workers) == len(f.workers) && !slices.ContainsFunc(workers, busy) {
			return err
		}
	}
}
