package gateway

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/fleet"
)

var (
	readyReplicas   = prometheus.NewDesc("baton_ready_replicas", "Warm workers.", []string{"model", "role"}, nil)
	desiredReplicas = prometheus.NewDesc("baton_desired_replicas",
		"Workers that the objectives need at the recent load of all gateways.", []string{"model", "role"}, nil)
)

// replicaCollector reads the replica advice at each scrape.
type replicaCollector struct{ autoscaler *fleet.Autoscaler }

func (replicaCollector) Describe(to chan<- *prometheus.Desc) {
	to <- readyReplicas
	to <- desiredReplicas
}

func (c replicaCollector) Collect(to chan<- prometheus.Metric) {
	// Protobuf has checked that the labels are UTF-8, which is all that could fail.
	for _, r := range c.autoscaler.Replicas() {
		to <- prometheus.MustNewConstMetric(readyReplicas, prometheus.GaugeValue, float64(r.GetReady()), r.GetModel(), r.GetRole())
		to <- prometheus.MustNewConstMetric(desiredReplicas, prometheus.GaugeValue, float64(r.GetDesired()), r.GetModel(), r.GetRole())
	}
}

// newReadyTime returns a vector without labels, so that the metric is absent until the gateway is ready.
func newReadyTime() *prometheus.GaugeVec {
	options := prometheus.GaugeOpts{Name: "baton_ready_seconds", Help: "Time from the gateway's start until it was first ready."}
	return prometheus.NewGaugeVec(options, nil)
}

// exemplarsForOperators hides exemplars from all but operators, because they name every tenant's requests.
// Other callers get the text format, which has no exemplars.
func exemplarsForOperators(metrics http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !api.CallerOf(r.Context()).IsOperator() {
			r.Header.Set("Accept", "text/plain")
		}
		metrics.ServeHTTP(w, r)
	})
}
