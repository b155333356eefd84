package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v4/process"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/baton/baton/benchmarks/internal/servers"
	"github.com/baton/baton/benchmarks/internal/wait"
	"github.com/baton/baton/benchmarks/load"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	// settleTime lets cache and load reports arrive, and lets the threads of the server that was measured before stop spinning.
	settleTime  = 500 * time.Millisecond
	idleTimeout = 2 * time.Minute
)

// fleet is a running `baton up`, with a gRPC connection to its gateway.
type fleet struct {
	server  *servers.Server
	conn    *grpc.ClientConn
	client  batonv1.InferenceServiceClient
	workers []*batonv1.Worker
}

func startFleet(ctx context.Context, baton servers.Baton, flags []string) (f *fleet, err error) {
	f = new(fleet)
	f.server, err = baton.Up(flags...).Start(ctx)
	if err != nil {
		return nil, err
	}
	// The flow-control windows are static, because gRPC sizes dynamic windows by answering each token with a ping.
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

// generate asks for exactly output greedy tokens. Its times count from arrival, which is in the past if the request is late.
// The function onTokens may be nil, and is as for receive.
func (f *fleet) generate(ctx context.Context, arrival time.Time, prompt []int32, output int, onTokens func(int) error) (reply, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	greedy := &batonv1.Parameters{MaxTokens: new(int32(output)), Temperature: new(0.0), IgnoreEos: true}
	stream, err := f.client.GenerateStream(ctx, &batonv1.GenerateRequest{PromptTokenIds: prompt, Parameters: greedy})
	if err != nil {
		return reply{}, err
	}
	return receive(stream, arrival, onTokens)
}

// generateAlone lets the machine settle, and then sends one request.
func (f *fleet) generateAlone(ctx context.Context, prompt []int32, output int) (reply, error) {
	if err := wait.Sleep(ctx, settleTime); err != nil {
		return reply{}, err
	}
	return f.generate(ctx, time.Now(), prompt, output, nil)
}

func (f *fleet) chat(ctx context.Context, request *batonv1.ChatRequest) (reply, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	arrival := time.Now()
	stream, err := f.client.ChatStream(ctx, request)
	if err != nil {
		return reply{}, err
	}
	return receive(stream, arrival, nil)
}

// requestOptions are those of a load.Target for this fleet's model.
func (f *fleet) requestOptions(api string) load.RequestOptions {
	return load.RequestOptions{Model: f.workers[0].GetModel(), API: api, IgnoreEOS: true, Vocabulary: int(f.workers[0].GetVocabularySize())}
}

func (f *fleet) listWorkers(ctx context.Context) ([]*batonv1.Worker, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	list, err := f.client.ListWorkers(ctx, &batonv1.ListWorkersRequest{})
	if err != nil {
		return nil, fmt.Errorf("list the workers: %w", err)
	}
	return list.GetWorkers(), nil
}

// awaitIdle returns when every worker is present and reports no work.
func (f *fleet) awaitIdle(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, idleTimeout, fmt.Errorf("the workers are still busy %s after the last request", idleTimeout))
	defer cancel()
	busy := func(w *batonv1.Worker) bool {
		return w.GetLoad().GetWaiting()+w.GetLoad().GetRunning() > 0 || w.GetDraining() != ""
	}
	for {
		if err := wait.Sleep(ctx, settleTime); err != nil {
			return err
		}
		workers, err := f.listWorkers(ctx)
		if err != nil {
			return err
		}
		if len(workers) == len(f.workers) && !slices.ContainsFunc(workers, busy) {
			return nil
		}
	}
}

// placements says which cores or GPUs each worker has.
func (f *fleet) placements() string {
	var parts []string
	for _, w := range f.workers {
		parts = append(parts, w.GetRole()+" on "+w.GetPlacement())
	}
	slices.Sort(parts)
	return strings.Join(parts, "; ")
}

// workerPIDs lists each process once, since two workers on one device share theirs.
func (f *fleet) workerPIDs() (pids []int32) {
	for _, w := range f.workers {
		pids = append(pids, w.GetPid())
	}
	slices.Sort(pids)
	return slices.Compact(pids)
}

// gatewayProcess returns the workers' parent, which runs the gateway and the embedded broker.
func (f *fleet) gatewayProcess(ctx context.Context) (*process.Process, error) {
	return (&process.Process{Pid: f.workers[0].GetPid()}).ParentWithContext(ctx)
}

// gatewayCPU returns the seconds of CPU time that the gateway's process has used.
func (f *fleet) gatewayCPU(ctx context.Context) (float64, error) {
	gateway, err := f.gatewayProcess(ctx)
	if err != nil {
		return 0, err
	}
	return cpuSeconds(ctx, gateway)
}

// residentMiB returns the resident memory of the gateway and its workers together.
func (f *fleet) residentMiB(ctx context.Context) (mebibytes float64, err error) {
	gateway, err := f.gatewayProcess(ctx)
	if err != nil {
		return 0, err
	}
	all := []*process.Process{gateway}
	for _, pid := range f.workerPIDs() {
		all = append(all, &process.Process{Pid: pid})
	}
	for _, p := range all {
		memory, err := p.MemoryInfoWithContext(ctx)
		if err != nil {
			return 0, err
		}
		mebibytes += float64(memory.RSS) / (1 << 20)
	}
	return mebibytes, nil
}

// fleets are the arms of one comparison. All are running, but only one is sent requests at a time.
type fleets []*fleet

// startFleets starts one fleet for each list of flags.
func startFleets(ctx context.Context, baton servers.Baton, flags ...[]string) (all fleets, err error) {
	for _, ofArm := range flags {
		f, err := startFleet(ctx, baton, ofArm)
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

// visitInTurn visits every arm. Each round begins with another arm, so that a drift in the machine's speed falls on all alike.
func (all fleets) visitInTurn(round int, visit func(arm int, f *fleet) error) error {
	for turn := range all {
		arm := (turn + round) % len(all)
		if err := visit(arm, all[arm]); err != nil {
			return err
		}
	}
	return nil
}
