package probe

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/baton/baton/services/telemetry/stats"
)

// ErrMissed means that the endpoint answered, but too slowly.
var ErrMissed = errors.New("an objective was missed")

// result is printed as JSON. Times are in milliseconds, and what was not measured is absent.
type result struct {
	Version   int          `json:"version"`
	Model     string       `json:"model"`
	Requests  int          `json:"requests"`
	DNS       *percentiles `json:"dns_ms,omitempty"`
	Connect   *percentiles `json:"connect_ms,omitempty"`
	TLS       *percentiles `json:"tls_ms,omitempty"`
	TTFT      *percentiles `json:"ttft_ms,omitempty"`
	ITL       *percentiles `json:"itl_ms,omitempty"`
	Outside   *percentiles `json:"outside_gateway_ms,omitempty"`
	Simulated bool         `json:"simulated"`
	Missed    []string     `json:"missed"`
}

type percentiles struct {
	P50 float64 `json:"p50"`
	P95 float64 `json:"p95"`
	P99 float64 `json:"p99"`
	Max float64 `json:"max"`
}

// judge computes the percentiles of the samples, and compares them with the objectives.
func (p *Prober) judge(samples []sample) result {
	over := func(of func(sample) []time.Duration) *percentiles {
		var all []time.Duration
		for _, s := range samples {
			all = append(all, of(s)...)
		}
		if found := stats.Percentiles(all); found != nil {
			return &percentiles{found.GetP50(), found.GetP95(), found.GetP99(), found.GetMax()}
		}
		return nil
	}
	phase := func(d *time.Duration) []time.Duration {
		if d == nil {
			return nil
		}
		return []time.Duration{*d}
	}
	r := result{
		Version: 1, Model: p.config.Model, Requests: len(samples), Simulated: samples[0].server.GetSimulated(), Missed: []string{},
		DNS:     over(func(s sample) []time.Duration { return phase(s.dns) }),
		Connect: over(func(s sample) []time.Duration { return phase(s.connect) }),
		TLS:     over(func(s sample) []time.Duration { return phase(s.tls) }),
		TTFT:    over(func(s sample) []time.Duration { return []time.Duration{s.ttft} }),
		ITL:     over(func(s sample) []time.Duration { return s.gaps }),
		Outside: over(func(s sample) []time.Duration {
			if s.server == nil {
				return nil
			}
			return []time.Duration{s.ttft - time.Duration(s.server.GetTtftMs()*float64(time.Millisecond))}
		}),
	}
	if p.config.TTFT > 0 && r.TTFT.P95 > stats.Milliseconds(p.config.TTFT) {
		r.Missed = append(r.Missed, "ttft")
	}
	if p.config.ITL > 0 && r.ITL != nil && r.ITL.P95 > stats.Milliseconds(p.config.ITL) {
		r.Missed = append(r.Missed, "itl")
	}
	return r
}

// Report sends count requests and prints their times. If an objective did not hold, the error is ErrMissed.
func (p *Prober) Report(ctx context.Context, count int, asJSON bool, out io.Writer) (err error) {
	samples := make([]sample, count)
	for i := range samples {
		samples[i], err = p.measure(ctx)
		if err != nil {
			return err
		}
	}
	r := p.judge(samples)
	if asJSON {
		err = json.NewEncoder(out).Encode(r)
	} else {
		_, err = io.WriteString(out, p.text(r))
	}
	if err == nil && len(r.Missed) > 0 {
		err = fmt.Errorf("%w: %s", ErrMissed, strings.ToUpper(strings.Join(r.Missed, " and ")))
	}
	return err
}

func (p *Prober) text(r result) string {
	var text strings.Builder
	fmt.Fprintf(&text, "%q at %s", r.Model, p.config.URL.Host)
	if r.Simulated {
		text.WriteString(" (simulated)")
	}
	fmt.Fprintf(&text, "\n%-16s %9s %9s %9s %9s\n", "ms", "p50", "p95", "p99", "max")
	row := func(name string, values *percentiles, objective time.Duration) {
		if values == nil {
			if objective > 0 {
				fmt.Fprintf(&text, "%-16s not measured: the answer came in one chunk\n", name)
			}
			return
		}
		fmt.Fprintf(&text, "%-16s %9.1f %9.1f %9.1f %9.1f", name, values.P50, values.P95, values.P99, values.Max)
		switch {
		case objective == 0:
		case values.P95 > stats.Milliseconds(objective):
			fmt.Fprintf(&text, "  MISSES %s", objective)
		default:
			fmt.Fprintf(&text, "  within %s", objective)
		}
		text.WriteString("\n")
	}
	row("DNS", r.DNS, 0)
	row("connect", r.Connect, 0)
	row("TLS", r.TLS, 0)
	row("TTFT", r.TTFT, p.config.TTFT)
	row("  outside Baton", r.Outside, 0)
	row("ITL", r.ITL, p.config.ITL)
	return text.String()
}
