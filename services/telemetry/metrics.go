package telemetry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/semaphore"
)

const (
	maxConcurrentScrapes = 8
	scrapeTimeout        = 30 * time.Second
)

// LatencyBuckets returns histogram bounds in seconds. The default TTFT and ITL objectives are among the bounds.
func LatencyBuckets() []float64 {
	return []float64{.001, .002, .005, .01, .02, .035, .05, .075, .1, .15, .2, .35, .5, .75, 1, 2, 5, 10, 30, 120, 600}
}

// NewRegistry returns a Prometheus registry that already has the process and Go runtime collectors.
func NewRegistry() *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return registry
}

// Handler serves the metrics that metricsFor chooses for each scrape, with exemplars for a scraper that asks for OpenMetrics.
func Handler(metricsFor func(*http.Request) prometheus.Gatherer) http.Handler {
	scrapes := semaphore.NewWeighted(maxConcurrentScrapes)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !scrapes.TryAcquire(1) {
			http.Error(w, "too many scrapes at once; retry later", http.StatusServiceUnavailable)
			return
		}
		defer scrapes.Release(1)
		promhttp.HandlerFor(metricsFor(r), promhttp.HandlerOpts{EnableOpenMetrics: true}).ServeHTTP(w, r)
	})
}

// HandleProbes adds the liveness and readiness routes that an orchestrator such as Kubernetes probes.
func HandleProbes(mux *http.ServeMux, ready func() bool) {
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") })
	readiness := func(w http.ResponseWriter, _ *http.Request) {
		if !ready() {
			http.Error(w, "waiting for workers", http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ready\n")
	}
	mux.HandleFunc("GET /readyz", readiness)
	// Routers and load generators that were made for other LLM servers probe this path.
	mux.HandleFunc("GET /health", readiness)
}

// Serve answers GET /metrics and the probes until ctx is done, and closes the listener.
func Serve(ctx context.Context, listener net.Listener, registry *prometheus.Registry, ready func() bool) error {
	mux := http.NewServeMux()
	HandleProbes(mux, ready)
	mux.Handle("GET /metrics", Handler(func(*http.Request) prometheus.Gatherer { return registry }))
	server := &http.Server{Handler: mux, ReadTimeout: scrapeTimeout, WriteTimeout: scrapeTimeout, IdleTimeout: 4 * scrapeTimeout}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve metrics on %s: %w", listener.Addr(), err)
	}
	return nil
}
