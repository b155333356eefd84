package observe

import (
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/record"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/telemetry"
	"github.com/baton/baton/services/telemetry/stats"
)

type metrics struct {
	ttft, itl, tpot, stages                        histograms
	genAITTFT, genAITPOT, genAIDuration            histograms
	requests, attainment, tokens, cache, fallbacks *prometheus.CounterVec
	ahead                                          *prometheus.CounterVec
	inFlight                                       prometheus.Gauge
}

func newMetrics(registry prometheus.Registerer, objectives policy.Objectives) *metrics {
	with := promauto.With(registry)
	latency := func(name, help string, more ...string) histograms {
		buckets := telemetry.LatencyBuckets()
		options := prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}
		return histograms{with.NewHistogramVec(options, append([]string{"model", "route", "class"}, more...)), buckets}
	}
	// These metrics' names and buckets follow OpenTelemetry's conventions for generative AI.
	genAI := func(name, help string, buckets []float64, more ...string) histograms {
		options := prometheus.HistogramOpts{
			Name: "gen_ai_server_" + name + "_seconds", Help: help, Buckets: buckets,
			ConstLabels: prometheus.Labels{"gen_ai_provider_name": "baton"},
		}
		return histograms{with.NewHistogramVec(options, append([]string{"gen_ai_operation_name", "gen_ai_request_model"}, more...)), buckets}
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, append([]string{"model"}, labels...))
	}
	bounds := with.NewGaugeVec(
		prometheus.GaugeOpts{Name: "baton_objective_seconds", Help: "What 95% of a class's requests should meet."}, []string{"class", "latency"})
	for _, class := range policy.Classes() {
		objective := objectives.Of(class)
		bounds.WithLabelValues(string(class), "ttft").Set(objective.TTFT.Seconds())
		if objective.ITL > 0 {
			bounds.WithLabelValues(string(class), "itl").Set(objective.ITL.Seconds())
		}
	}
	return &metrics{
		ttft:   latency("baton_ttft_seconds", "From a request's arrival to its first token."),
		itl:    latency("baton_itl_seconds", "Each gap between two tokens."),
		tpot:   latency("baton_tpot_seconds", "A request's mean gap."),
		stages: latency("baton_stage_seconds", "The parts of the time to the first token.", "stage"),

		genAITTFT: genAI("time_to_first_token", "Time to the first token.",
			[]float64{.001, .005, .01, .02, .04, .06, .08, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10}),
		genAITPOT: genAI("time_per_output_token", "Time for each token after the first.",
			[]float64{.01, .025, .05, .075, .1, .15, .2, .3, .4, .5, .75, 1, 2.5}),
		genAIDuration: genAI("request_duration", "Time of a whole request.", prometheus.ExponentialBuckets(.01, 2, 14), "error_type"),

		requests:   counter("baton_requests_total", "Finished requests.", "class", "outcome"),
		attainment: counter("baton_attainment_total", "Finished requests, by whether they met their class's objectives.", "class", "result"),
		tokens:     counter("baton_tokens_total", "Tokens of finished requests.", "kind"),
		cache:      counter("baton_cache_tokens_total", "Prompt tokens, by the cache that had them.", "result"),
		fallbacks:  counter("baton_fallbacks_total", "Times that a request left its intended route.", "kind"),
		ahead:      counter("baton_prefill_ahead_total", "Prompts to prefill ahead, by whether they were prefilled or dropped.", "result"),

		inFlight: with.NewGauge(prometheus.GaugeOpts{Name: "baton_requests_in_flight", Help: "Requests that have not finished."}),
	}
}

// zero creates the series of a model's fallbacks, failures and missed objectives.
func (m *metrics) zero(model string) {
	for _, kind := range record.Fallbacks() {
		m.fallbacks.WithLabelValues(model, string(kind))
	}
	for _, result := range []string{"prefilled", "dropped"} {
		m.ahead.WithLabelValues(model, result)
	}
	for _, class := range policy.Classes() {
		for _, result := range []string{"met", "missed_ttft", "missed_itl", "failed"} {
			m.attainment.WithLabelValues(model, string(class), result)
		}
		for _, outcome := range []codes.Code{codes.OK, codes.ResourceExhausted, codes.Unavailable, codes.DeadlineExceeded, codes.Internal} {
			m.requests.WithLabelValues(model, string(class), outcomeName(outcome))
		}
	}
}

func outcomeName(outcome codes.Code) string { return strings.ToLower(code.Code(outcome).String()) }

// seriesMetrics are the metrics of one series, looked up by their labels once and not for each token.
type seriesMetrics struct {
	ttft, itl, tpot, genAITTFT, genAITPOT *histogram
	stages                                map[string]*histogram
	memory, disk, peer, miss              prometheus.Counter
}

func (m *metrics) ofSeries(l labels) seriesMetrics {
	cache := func(result string) prometheus.Counter { return m.cache.WithLabelValues(l.model, result) }
	s := seriesMetrics{
		ttft:      m.ttft.with(l.model, l.route, l.class),
		itl:       m.itl.with(l.model, l.route, l.class),
		tpot:      m.tpot.with(l.model, l.route, l.class),
		genAITTFT: m.genAITTFT.with(l.operation, l.model),
		genAITPOT: m.genAITPOT.with(l.operation, l.model),
		stages:    map[string]*histogram{},
		memory:    cache("memory"), disk: cache("disk"), peer: cache("peer"), miss: cache("miss"),
	}
	for _, stage := range stats.StageNames {
		if l.route != "remote" {
			s.stages[stage] = m.stages.with(l.model, l.route, l.class, stage)
		}
	}
	return s
}

// ending is how a request ended. Its labels have no route.
type ending struct {
	labels
	outcome codes.Code
	// result is what Request.attainment returned.
	result string
}

// endingMetrics are the metrics of one ending, looked up once. For a request that was not admitted, all but requests are nil.
type endingMetrics struct {
	outcome                                 string
	requests, attainment, prompt, generated prometheus.Counter
	duration                                *histogram
}

func (m *metrics) ofEnding(e ending) *endingMetrics {
	outcome := outcomeName(e.outcome)
	counted := &endingMetrics{outcome: outcome, requests: m.requests.WithLabelValues(e.model, e.class, outcome)}
	if e.class == "" {
		return counted
	}
	if e.outcome == codes.OK {
		outcome = ""
	}
	counted.duration = m.genAIDuration.with(e.operation, e.model, outcome)
	counted.prompt = m.tokens.WithLabelValues(e.model, "prompt")
	counted.generated = m.tokens.WithLabelValues(e.model, "generated")
	if e.result != "" {
		counted.attainment = m.attainment.WithLabelValues(e.model, e.class, e.result)
	}
	return counted
}

func (m *endingMetrics) count(now time.Time, r *Request, usage *batonv1.Usage) {
	m.requests.Inc()
	if m.attainment != nil {
		m.attainment.Inc()
	}
	if m.duration != nil {
		m.duration.observe(now, now.Sub(r.arrival.At).Seconds(), r)
		add(m.prompt, usage.GetPromptTokens())
		add(m.generated, usage.GetCompletionTokens())
	}
}

// add ignores a negative count, at which a counter would panic.
func add(counter prometheus.Counter, count int32) {
	if count > 0 {
		counter.Add(float64(count))
	}
}
