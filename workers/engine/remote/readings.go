package remote

import (
	"bytes"
	"context"
	"net/http"
	"strings"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/baton/baton/services/openaiclient"
)

const maxMetricsBytes = 16 << 20

// metrics is a scrape. It is empty if the server has them turned off.
type metrics map[string]*dto.MetricFamily

func (s *Server) scrape(ctx context.Context) (metrics, error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	const route = "metrics"
	reply, err := s.client.Fetch(ctx, openaiclient.Call{Route: route, MaxBytes: maxMetricsBytes})
	if openaiclient.StatusOf(err) == http.StatusNotFound {
		return nil, nil
	}
	if err != nil {
		return nil, s.classify(ctx, route, err)
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(reply))
	return families, s.classify(ctx, route, err)
}

// gauge joins the series of some gauges, of which a server has one for each rank. It is nil without any.
func (m metrics) gauge(join func(a, b float64) float64, names ...string) (value *float64) {
	for _, name := range names {
		for _, series := range m[name].GetMetric() {
			if value == nil {
				value = new(0.0)
			}
			*value = join(*value, series.GetGauge().GetValue())
		}
	}
	return value
}

func add(a, b float64) float64 { return a + b }

func (m metrics) label(family, name string) string {
	for _, series := range m[family].GetMetric() {
		for _, label := range series.GetLabel() {
			if label.GetName() == name {
				return label.GetValue()
			}
		}
	}
	return ""
}

func (m metrics) hasAny(prefix string) bool {
	for name := range m {
		if strings.HasPrefix(name, prefix) {
			return true
		}
	}
	return false
}
