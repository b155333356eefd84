package observe

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/telemetry"
)

type metrics struct {
	ttft, itl, tpot, stages                        *prometheus.HistogramVec
	genAITTFT, genAITPOT, genAIDuration            *prometheus.HistogramVec
	requests, attainment, tokens, cache, fallbacks *prometheus.CounterVec
	inFlight                                       prometheus.Gauge
}

func newMetrics(registry prometheus.Registerer, objectives policy.Objectives) *metrics {
	with := promauto.With(registry)
	latency := func(name, help string, more ...string) *prometheus.HistogramVec {
		return with.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: telemetry.LatencyBuckets()}, append([]string{"model", "route", "class"}, more...))
	}
	// The names and buckets are OpenTelemetry's.
	genAI := func(name, help string, buckets []float64, more ...string) *prometheus.HistogramVec {
		return with.NewHistogramVec(
			prometheus.HistogramOpts{Name: "gen_ai_server_" + name + "_seconds", Help: help, Buckets: buckets, ConstLabels: prometheus.Labels{"gen_ai_provider_name": "baton"}},
			append([]string{"gen_ai_operation_name", "gen_ai_request_model"}, more...))
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, append([]string{"model"}, labels...))
	}
	bounds := with.NewGaugeVec(prometheus.GaugeOpts{Name: "baton_objective_seconds", Help: "What 95% of a class's requests should meet."}, []string{"class", "latency"})
	for _, class := range policy.Classes() {
		objective := objectives.Of(class)
		if bounds.WithLabelValues(string(class), "ttft").Set(objective.TTFT.Seconds()); objective.ITL > 0 {
			bounds.WithLabelValues(string(class), "itl").Set(objective.ITL.Seconds())
		}
	}
	return &metrics{
		ttft:   latency("baton_ttft_seconds", "From a request's arrival to its first token."),
		itl:    latency("baton_itl_seconds", "Each gap between two tokens."),
		tpot:   latency("baton_tpot_seconds", "A request's mean gap."),
		stages: latency("baton_stage_seconds", "The parts of the time to the first token.", "stage"),

		genAITTFT:     genAI("time_to_first_token", "Time to the first token.", []float64{.001, .005, .01, .02, .04, .06, .08, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10}),
		genAITPOT:     genAI("time_per_output_token", "Time for each token after the first.", []float64{.01, .025, .05, .075, .1, .15, .2, .3, .4, .5, .75, 1, 2.5}),
		genAIDuration: genAI("request_duration", "Time of a whole request.", prometheus.ExponentialBuckets(.01, 2, 14), "error_type"),

		requests:   counter("baton_requests_total", "Finished requests.", "class", "outcome"),
		attainment: counter("baton_attainment_total", "Finished requests, by whether they met their class's objectives.", "class", "result"),
		tokens:     counter("baton_tokens_total", "Tokens of finished requests.", "kind"),
		cache:      counter("baton_cache_tokens_total", "Prompt tokens, by the cache that had them.", "result"),
		fallbacks:  counter("baton_fallbacks_total", "Times that a request left its intended route.", "kind"),

		inFlight: with.NewGauge(prometheus.GaugeOpts{Name: "baton_requests_in_flight", Help: "Requests that have not finished."}),
	}
}

// histograms are those of one series, looked up once.
type histograms struct{ ttft, itl, tpot prometheus.Observer }

func (m *metrics) histograms(l labels) histograms {
	return histograms{m.ttft.WithLabelValues(l.model, l.route, l.class), m.itl.WithLabelValues(l.model, l.route, l.class), m.tpot.WithLabelValues(l.model, l.route, l.class)}
}

func observeWith(histogram prometheus.Observer, value float64, exemplar prometheus.Labels) {
	histogram.(prometheus.ExemplarObserver).ObserveWithExemplar(value, exemplar)
}
