package engineclient

import (
	"strings"

	dto "github.com/prometheus/client_model/go"
)

// metrics is one scrape of a server's Prometheus metrics, by name.
type metrics map[string]*dto.MetricFamily

// gauge combines all series of the named gauges, of which a server has one for each rank. It returns nil if there are none.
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

// label returns a label's value in the first series of a family that has it.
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
