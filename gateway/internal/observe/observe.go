// Package observe follows each request for the operator: in a trace, in metrics,
// in one log line, and in the history that the console shows. It never sees a prompt or an output.
//
// That history has three parts, each in bounded memory: figures for every 5 s (window.go), finished requests (history.go),
// and what happened to workers (fleet.go). activity.go reads them, and findings.go says what is wrong.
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
	config   Config
	metrics  *metrics
	calendar calendar
	history  *history
	fleet    *Fleet

	mu sync.Mutex
	// models are the values of the label "model", and expected those of them whose counters exist.
	models, expected map[string]bool
	series           map[labels]*seriesMetrics
	endings          map[ending]*endingMetrics
	// waiting are the requests without a token.
	waiting    map[*Request]struct{}
	timeSeries map[modelClass]*timeSeries
}

// New returns an observer that has seen nothing.
func New(c Config) *Observer {
	o := &Observer{
		config: c, metrics: newMetrics(c.Registry, c.Objectives),
		models:     map[string]bool{},
		expected:   map[string]bool{},
		series:     map[labels]*seriesMetrics{},
		endings:    map[ending]*endingMetrics{},
		waiting:    map[*Request]struct{}{},
		timeSeries: map[modelClass]*timeSeries{},
		calendar:   calendar{start: time.Now()},
	}
	o.history = newHistory(o.calendar)
	o.fleet = newFleet(func(model string) string {
		o.mu.Lock()
		defer o.mu.Unlock()
		return o.label(model)
	})
	return o
}

// Fleet returns the part that follows the workers. It is nil for a nil Observer.
func (o *Observer) Fleet() *Fleet {
	if o == nil {
		return nil
	}
	return o.fleet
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

// modelClass is empty for a request that was turned away before those were known.
type modelClass struct {
	model string
	class policy.Class
}

func modelClassOf(s *batonv1.RequestSummary) modelClass {
	return modelClass{s.GetModel(), policy.Class(s.GetClass())}
}

// isOf applies a filter by model. A request whose model is not known may have been for any.
func (m modelClass) isOf(model string) bool { return model == "" || m.model == "" || m.model == model }

func (o *Observer) seriesOf(l labels) *seriesMetrics {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.series[l] == nil {
		o.series[l] = new(o.metrics.ofSeries(l))
	}
	return o.series[l]
}

func (o *Observer) timeSeriesOf(of modelClass) *timeSeries {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.timeSeries[of] == nil {
		o.timeSeries[of] = &timeSeries{calendar: o.calendar, objective: o.config.Objectives.Of(of.class)}
	}
	return o.timeSeries[of]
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
