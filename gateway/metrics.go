package gateway

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/keys"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry"
)

var (
	readyReplicas   = prometheus.NewDesc("baton_ready_replicas", "Warm workers.", []string{"model", "role"}, nil)
	desiredReplicas = prometheus.NewDesc("baton_desired_replicas",
		"Workers that the objectives need at the recent load of all gateways.", []string{"model", "role"}, nil)

	keyRequests = prometheus.NewDesc("baton_key_requests_total",
		"Requests that were admitted, or refused by a limit of their key.", []string{"result", "key"}, nil)
	keyTokens     = prometheus.NewDesc("baton_key_tokens_total", "Tokens, counted as they are served.", []string{"kind", "key"}, nil)
	keyDeviceTime = prometheus.NewDesc("baton_key_device_seconds_total", "The key's share of the workers' engine calls.", []string{"key"}, nil)
	keyEnergy     = prometheus.NewDesc("baton_key_energy_joules_total", "The key's share of the GPUs' energy.", []string{"key"}, nil)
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

// keyMetrics has a counter for each field of a key's usage.
var keyMetrics = []struct {
	description *prometheus.Desc
	labels      []string
	value       func(*batonv1.KeyUsage) float64
}{
	{keyRequests, []string{"admitted"}, (*batonv1.KeyUsage).GetRequests},
	{keyRequests, []string{"limited"}, (*batonv1.KeyUsage).GetLimitedRequests},
	{keyTokens, []string{"prompt"}, (*batonv1.KeyUsage).GetPromptTokens},
	{keyTokens, []string{"cached"}, (*batonv1.KeyUsage).GetCachedTokens},
	{keyTokens, []string{"generated"}, (*batonv1.KeyUsage).GetGeneratedTokens},
	{keyDeviceTime, nil, (*batonv1.KeyUsage).GetDeviceSeconds},
	{keyEnergy, nil, (*batonv1.KeyUsage).GetEnergyJoules},
}

// usageCollector has the usage for one scrape.
type usageCollector []*batonv1.KeyUsage

func (usageCollector) Describe(chan<- *prometheus.Desc) {}

func (c usageCollector) Collect(to chan<- prometheus.Metric) {
	for _, usage := range c {
		for _, m := range keyMetrics {
			// Energy is absent until a GPU has reported some, as in the record.
			if m.description == keyEnergy && usage.GetEnergyJoules() == 0 {
				continue
			}
			// A key's name is UTF-8, which is all that could fail.
			to <- prometheus.MustNewConstMetric(m.description, prometheus.CounterValue, m.value(usage), append(m.labels, usage.GetKey())...)
		}
	}
}

// metricsHandler serves the shared metrics and the usage by key. Only operators learn about other tenants' requests:
// any other caller gets its own key's usage, and the text format, which has no exemplars.
func metricsHandler(shared prometheus.Gatherer, ring *keys.Ring) http.Handler {
	return telemetry.Handler(func(r *http.Request) prometheus.Gatherer {
		caller := api.CallerOf(r.Context())
		usage := prometheus.NewRegistry()
		if caller.IsOperator() {
			usage.MustRegister(usageCollector(ring.Usage()))
		} else {
			usage.MustRegister(usageCollector{caller.Account.Usage.Snapshot()})
			r.Header.Set("Accept", "text/plain")
		}
		return prometheus.Gatherers{shared, usage}
	})
}
