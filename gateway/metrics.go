package gateway

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/baton/baton/gateway/internal/fleet"
)

var (
	readyReplicas   = prometheus.NewDesc("baton_ready_replicas", "Warm workers.", []string{"model", "role"}, nil)
	desiredReplicas = prometheus.NewDesc("baton_desired_replicas", "Workers that the objectives need at the recent load of all gateways.", []string{"model", "role"}, nil)
)

// replicaCollector reads the fleet at each scrape.
type replicaCollector struct{ fleet *fleet.Fleet }

func (replicaCollector) Describe(to chan<- *prometheus.Desc) {
	to <- readyReplicas
	to <- desiredReplicas
}

func (c replicaCollector) Collect(to chan<- prometheus.Metric) {
	// Protobuf has checked that the labels are UTF-8, which is all that could fail.
	for _, r := range c.fleet.Replicas() {
		to <- prometheus.MustNewConstMetric(readyReplicas, prometheus.GaugeValue, float64(r.GetReady()), r.GetModel(), r.GetRole())
		to <- prometheus.MustNewConstMetric(desiredReplicas, prometheus.GaugeValue, float64(r.GetDesired()), r.GetModel(), r.GetRole())
	}
}

func newMetricsHandler(f *fleet.Fleet) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(replicaCollector{f})
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{})
}
