// Package observe follows each request for the operator: in a trace, in metrics,
// in one log line, and in the short history that the console shows. It never sees a prompt or an output.
package observe

import (
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/trace"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

const (
	// maxModels bounds the values of the label "model".
	maxModels = 256
	// OtherModel is the label for any further model, and for a name that no worker or setting has.
	OtherModel = "other"
)

// Config is an Observer's dependencies.
type Config struct {
	// Tracer and Log may be nil. Log must not block.
	Tracer     trace.Tracer
	Log        *slog.Logger
	Registry   prometheus.Registerer
	Objectives policy.Objectives
}

// Observer is safe for concurrent use. A nil Observer observes nothing.
type Observer struct {
	config  Config
	metrics *metrics

	mu sync.Mutex
	// models are the values of the label "model", and expected those of them whose counters exist.
	models, expected map[string]bool
	series           map[labels]*series
	endings          map[ending]*endingMetrics
	// waiting are the requests without a token.
	waiting map[*Request]struct{}
	// finished has a history for each model and class. The other labels in its keys are empty.
	finished map[labels]*history
}

// New returns an observer that has seen nothing.
func New(c Config) *Observer {
	return &Observer{
		config: c, metrics: newMetrics(c.Registry, c.Objectives),
		models:   map[string]bool{},
		expected: map[string]bool{},
		series:   map[labels]*series{},
		endings:  map[ending]*endingMetrics{},
		waiting:  map[*Request]struct{}{},
		finished: map[labels]*history{},
	}
}

// Expect creates a model's counters of rare events at 0. Prometheus sees no increase in a series that begins at 1.
func (o *Observer) Expect(model string) {
	if o == nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.expected[model] && o.label(model) == model {
		o.expected[model] = true
		o.metrics.zero(model)
	}
}

// PrefilledAhead counts a prompt that was prefilled ahead of its request, or else dropped.
func (o *Observer) PrefilledAhead(model string, prefilled bool) {
	if o == nil {
		return
	}
	result := "dropped"
	if prefilled {
		result = "prefilled"
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.metrics.ahead.WithLabelValues(o.label(model), result).Inc()
}

// labels are the metrics' labels. Each has a bounded set of values, so the maps that they key are bounded too.
type labels struct{ model, route, class, operation string }

// series has the latencies of the requests with one set of labels: as metrics, and as recent samples for the console.
type series struct {
	seriesMetrics

	mu     sync.Mutex
	firsts ring[policy.FirstToken]
	gaps   ring[time.Duration]
}

func (o *Observer) seriesOf(l labels) *series {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.series[l] == nil {
		o.series[l] = &series{
			seriesMetrics: o.metrics.ofSeries(l),
			firsts:        ring[policy.FirstToken]{size: keptFirsts},
			gaps:          ring[time.Duration]{size: keptGaps},
		}
	}
	return o.series[l]
}

// label returns the value of the label "model" for a model. The caller holds the lock.
func (o *Observer) label(model string) string {
	if !o.models[model] && len(o.models) >= maxModels {
		return OtherModel
	}
	o.models[model] = true
	return model
}

func (o *Observer) metricsOf(e ending) *endingMetrics {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.endings[e] == nil {
		o.endings[e] = o.metrics.ofEnding(e)
	}
	return o.endings[e]
}

func (o *Observer) remember(summary *batonv1.RequestSummary, unanswered bool, now time.Time) {
	o.mu.Lock()
	defer o.mu.Unlock()
	l := labels{model: summary.GetModel(), class: summary.GetClass()}
	if o.finished[l] == nil {
		o.finished[l] = newHistory()
	}
	o.finished[l].add(now, summary, unanswered)
}
