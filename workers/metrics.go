package workers

import (
	"context"
	"sync"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry"
)

// serveMetrics serves the worker's latest presence as Prometheus metrics, and its readiness, until stop is called.
func serveMetrics(ctx context.Context, c Config, r *reporter) (stop func()) {
	if c.Metrics == nil {
		return func() {}
	}
	registry := telemetry.NewRegistry()
	registry.MustRegister(telemetry.Workers(func() []*batonv1.Worker {
		if self := r.latest.Load().GetWorker(); self != nil {
			return []*batonv1.Worker{self}
		}
		return nil
	}))
	ready := func() bool {
		self := r.latest.Load().GetWorker()
		return self != nil && self.GetDraining() == ""
	}
	ctx, cancel := context.WithCancel(ctx)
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
