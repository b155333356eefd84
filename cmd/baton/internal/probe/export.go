package probe

import (
	"context"
	"log/slog"
	"net"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/errgroup"

	"github.com/baton/baton/services/telemetry"
)

type metrics struct {
	ttft, itl prometheus.Histogram
	setup     *prometheus.HistogramVec
	probes    *prometheus.CounterVec
	// success is a vector without labels, so that it has no value before the first probe.
	success *prometheus.GaugeVec
}

func newMetrics(registry prometheus.Registerer) metrics {
	with := promauto.With(registry)
	latency := func(name, help string) prometheus.HistogramOpts {
		return prometheus.HistogramOpts{Name: "baton_probe_" + name + "_seconds", Help: help, Buckets: telemetry.LatencyBuckets()}
	}
	m := metrics{
		ttft:  with.NewHistogram(latency("ttft", "From a ready connection to the first token.")),
		itl:   with.NewHistogram(latency("itl", "Each gap between two chunks with output.")),
		setup: with.NewHistogramVec(latency("setup", "The phases of making a connection."), []string{"phase"}),
		probes: with.NewCounterVec(
			prometheus.CounterOpts{Name: "baton_probes_total", Help: "Probes, by whether they met the objectives."}, []string{"result"}),
		success: with.NewGaugeVec(
			prometheus.GaugeOpts{Name: "baton_probe_success", Help: "1 if the latest probe met the objectives."}, nil),
	}
	for _, result := range []string{"met", "missed", "failed"} {
		m.probes.WithLabelValues(result)
	}
	return m
}

func (m metrics) observe(s sample) {
	m.ttft.Observe(s.ttft.Seconds())
	for _, gap := range s.gaps {
		m.itl.Observe(gap.Seconds())
	}
	for phase, took := range map[string]*time.Duration{"dns": s.dns, "connect": s.connect, "tls": s.tls} {
		if took != nil {
			m.setup.WithLabelValues(phase).Observe(took.Seconds())
		}
	}
}

// Export probes at an interval and serves the results, until ctx is done. It closes the listener.
func (p *Prober) Export(ctx context.Context, listener net.Listener, interval time.Duration, log *slog.Logger) error {
	registry := telemetry.NewRegistry()
	m := newMetrics(prometheus.WrapRegistererWith(prometheus.Labels{"target": p.config.URL.Host}, registry))
	log.Info("serving metrics", "address", listener.Addr())
	serving, ctx := errgroup.WithContext(ctx)
	serving.Go(func() error { return telemetry.Serve(ctx, listener, registry, func() bool { return true }) })
	ticks := time.NewTicker(interval)
	defer ticks.Stop()
	for ctx.Err() == nil {
		result := "failed"
		success := 0.0
		if s, err := p.measure(ctx); err == nil {
			m.observe(s)
			result = "missed"
			if len(p.judge([]sample{s}).Missed) == 0 {
				result = "met"
				success = 1
			}
		} else if ctx.Err() == nil {
			log.Warn("a probe failed", "error", err)
		}
		m.probes.WithLabelValues(result).Inc()
		m.success.WithLabelValues().Set(success)
		select {
		case <-ticks.C:
		case <-ctx.Done():
		}
	}
	return serving.Wait()
}
