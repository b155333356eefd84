package workers

import (
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/host/gpu"
)

const (
	rateWindow = time.Minute
	rateStep   = time.Second
)

// speedometer turns a worker's counters into rates.
type speedometer struct{ marks []mark }

type mark struct {
	at                time.Time
	prompt, generated int64
	joules            *float64
}

func (s *speedometer) rates(now time.Time, w *batonv1.Worker, devices int) *batonv1.Rates {
	latest := mark{now, w.GetCounters().GetPromptTokens(), w.GetCounters().GetGeneratedTokens(), gpu.Sum(w.GetGpus(), func(g *batonv1.GPU) *float64 { return g.EnergyJoules })}
	s.marks = slices.DeleteFunc(s.marks, func(m mark) bool { return now.Sub(m.at) > rateWindow })
	if len(s.marks) == 0 || now.Sub(s.marks[len(s.marks)-1].at) >= rateStep {
		s.marks = append(s.marks, latest)
	}
	oldest := s.marks[0]
	seconds := max(rateStep, now.Sub(oldest.at)).Seconds()
	prompt, generated := float64(latest.prompt-oldest.prompt), float64(latest.generated-oldest.generated)
	own := generated
	if w.GetRole() == roles.Prefill {
		own = prompt
	}
	rates := &batonv1.Rates{
		PromptTokensPerSecond: prompt / seconds, GeneratedTokensPerSecond: generated / seconds,
		TokensPerMinutePerDevice: own / seconds * time.Minute.Seconds() / float64(max(1, devices)),
	}
	if own > 0 && latest.joules != nil && oldest.joules != nil && *latest.joules > *oldest.joules {
		rates.JoulesPerToken = new((*latest.joules - *oldest.joules) / own)
	}
	return rates
}
