package workers

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/host/gpu"
	"github.com/baton/baton/services/telemetry"
)

// account is the worker's latest presence, for its own metrics and for pings. It is empty while it loads.
type account struct {
	atomic.Pointer[batonv1.Presence]
}

// serveMetrics returns what ends the server.
func (a *account) serveMetrics(ctx context.Context, c Config) (stop func()) {
	if c.Metrics == nil {
		return func() {}
	}
	registry := telemetry.NewRegistry()
	registry.MustRegister(telemetry.Workers(func() []*batonv1.Worker {
		if self := a.Load().GetWorker(); self != nil {
			return []*batonv1.Worker{self}
		}
		return nil
	}))
	ctx, cancel := context.WithCancel(ctx)
	ready := func() bool { return a.Load() != nil && a.Load().GetWorker().GetDraining() == "" }
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := telemetry.Serve(ctx, c.Metrics, registry, ready); err != nil {
			c.Log.Error("serving on without metrics", "error", err)
		}
	})
	return func() {
		cancel()
		serving.Wait()
	}
}

// openGPUs returns nil if there is nothing to watch. It fails only for a GPU that the operator named.
func openGPUs(c Config, used []string) (*gpu.Monitor, error) {
	devices := c.GPUs
	if len(devices) == 0 {
		devices = used
	}
	if len(devices) == 0 {
		return nil, nil
	}
	monitor, err := gpu.Open(devices)
	switch {
	case err == nil:
	case errors.Is(err, gpu.ErrUnavailable):
		// Whoever starts workers says that once for all.
	case len(c.GPUs) > 0:
		return nil, fmt.Errorf("--nvml-gpus: %w", err)
	case slices.Contains(devices, ""):
		c.Log.Warn("the engine does not tell its GPUs' bus ids, so they are not watched; name them with --nvml-gpus")
	default:
		c.Log.Warn("the engine's GPUs are not watched; name them with --nvml-gpus", "error", err)
	}
	return monitor, nil
}

// watchGPUs lasts until ctx is done.
func (p *parts) watchGPUs(ctx context.Context, c Config) {
	var warned atomic.Bool
	p.GPUs.Run(ctx, func() {
		if _, fault := p.GPUs.State(); fault != "" && !warned.Swap(true) {
			c.Log.Error("draining: no new work is taken; reset or replace the GPU, and restart this worker", "reason", fault)
			p.beginDraining(errors.New(fault))
		}
		p.Changed()
	})
}
