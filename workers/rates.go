package workers

import (
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/host/gpu"
)

// Rates are averaged over rateWindow, from samples that are at least rateStep apart.
const (
	rateWindow = time.Minute
	rateStep   = time.Second
)

// rateMeter turns a worker's counters into rates.
type rateMeter struct{ samples []counterSample }

type counterSample struct {
	at                time.Time
	prompt, generated int64
	// joules is nil without a reading.
	joules *float64
}

// update takes in a worker's present counters, and returns its rates.
func (m *rateMeter) update(now time.Time, w *batonv1.Worker, devices int) *batonv1.Rates {
	latest := counterSample{
		at:        now,
		prompt:    w.GetCounters().GetPromptTokens(),
		generated: w.GetCounters().GetGeneratedTokens(),
		joules:    gpu.Sum(w.GetGpus(), func(g *batonv1.GPU) *float64 { return g.EnergyJoules }),
	}
	m.samples = slices.DeleteFunc(m.samples, func(s counterSample) bool { return now.Sub(s.at) > rateWindow })
	if len(m.samples) == 0 || now.Sub(m.samples[len(m.samples)-1].at) >= rateStep {
		m.samples = append(m.samples, latest)
	}

	oldest := m.samples[0]
	seconds := max(rateStep, now.Sub(oldest.at)).Seconds()
	prompt := float64(latest.prompt - oldest.prompt)
	generated := float64(latest.generated - oldest.generated)
	// A worker's efficiency is measured in the tokens of its role.
	roleTokens := generated
	if w.GetRole() == roles.Prefill {
		roleTokens = prompt
	}
	rates := &batonv1.Rates{
		PromptTokensPerSecond:    prompt / seconds,
		GeneratedTokensPerSecond: generated / seconds,
		TokensPerMinutePerDevice: roleTokens / seconds * time.Minute.Seconds() / float64(max(1, devices)),
	}
	if roleTokens > 0 && latest.joules != nil && oldest.joules != nil && *latest.joules > *oldest.joules {
		rates.JoulesPerToken = new((*latest.joules - *oldest.joules) / roleTokens)
	}
	return rates
}
