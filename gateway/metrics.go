package gateway

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/baton/baton/gateway/internal/relay"

	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/services/telemetry"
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

// newRegistry has the metrics that need no request.
func (g *Gateway) newRegistry() *prometheus.Registry {
	registry := telemetry.NewRegistry()
	registry.MustRegister(replicaCollector{g.fleet}, telemetry.Workers(g.fleet.Workers), g.readyTime)
	return registry
}

// newReadyTime has no labels, and no value until the gateway is ready.
func newReadyTime() *prometheus.GaugeVec {
	return prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "baton_ready_seconds", Help: "Time from the gateway's start until it was first ready."}, nil)
}

// exemplarsForOperators gives others the text format, which has none, since exemplars name every tenant's requests.
func exemplarsForOperators(metrics http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !relay.CallerOf(r.Context()).IsOperator() {
			r.Header.Set("Accept", "text/plain")
		}
		metrics.ServeHTTP(w, r)
	})
}
