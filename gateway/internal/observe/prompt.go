package observe

import (
	"slices"
	"time"

	"go.opentelemetry.io/otel/trace"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/stats"
)

// stripValues bounds what is kept of one request's gaps.
const stripValues = 240

// Prompt is one prompt of a request, from its first token on. It is for one goroutine, and does nothing if it is nil.
type Prompt struct {
	request *Request
	series  *series
	stream  trace.Span
	longest time.Duration
	// These are set by End.
	record       *batonv1.Record
	strip        []float32
	gapsPerValue int32
}

// FirstToken takes a prompt's record as of that token, which must not be changed later. The prompt must be ended.
func (r *Request) FirstToken(record *batonv1.Record, promptTokens int) *Prompt {
	if r == nil {
		return nil
	}
	r.stopWaiting()
	m, s := r.observer.metrics, r.observer.seriesOf(labels{r.model, record.GetRoute(), string(r.class)})
	observeWith(s.ttft, record.GetTtftMs()/1000, r.exemplar)
	observeWith(m.genAITTFT.WithLabelValues(r.arrival.Operation, r.model), record.GetTtftMs()/1000, r.exemplar)
	for stage, ms := range stats.EachStage(record.GetStagesMs()) {
		observeWith(m.stages.WithLabelValues(r.model, record.GetRoute(), string(r.class), stage), ms/1000, r.exemplar)
	}
	if hits := record.GetCache(); hits != nil {
		count := func(result string, tokens int32) {
			m.cache.WithLabelValues(r.model, result).Add(float64(max(0, tokens)))
		}
		count("memory", hits.GetMemoryTokens())
		count("disk", hits.GetDiskTokens())
		count("peer", hits.GetPeerTokens())
		count("miss", int32(promptTokens)-stats.Cached(hits))
	}
	s.mu.Lock()
	s.firsts.add(time.Now(), policy.FirstToken{Record: record, PromptTokens: promptTokens})
	s.mu.Unlock()
	return &Prompt{request: r, series: s, stream: r.traceStages(record)}
}

// Gap takes in the wait for a later token, which came now.
func (p *Prompt) Gap(now time.Time, gap time.Duration) {
	if p == nil {
		return
	}
	// An exemplar costs ten times as much, and only long gaps are looked up.
	if gap > p.longest {
		p.longest = gap
		observeWith(p.series.itl, gap.Seconds(), p.request.exemplar)
	} else {
		p.series.itl.Observe(gap.Seconds())
	}
	p.series.mu.Lock()
	p.series.gaps.add(now, gap)
	p.series.mu.Unlock()
}

// End takes its last record, and all its gaps.
func (p *Prompt) End(record *batonv1.Record, gaps []time.Duration) {
	if p == nil {
		return
	}
	r, sum := p.request, time.Duration(0)
	p.record, p.gapsPerValue = record, int32(max(1, (len(gaps)+stripValues-1)/stripValues))
	p.strip = make([]float32, 0, min(len(gaps), stripValues))
	for run := range slices.Chunk(gaps, int(p.gapsPerValue)) {
		p.strip = append(p.strip, float32(stats.Milliseconds(slices.Max(run))))
	}
	for _, gap := range gaps {
		sum += gap
	}
	if len(gaps) > 0 {
		tpot := sum.Seconds() / float64(len(gaps))
		observeWith(p.series.tpot, tpot, r.exemplar)
		observeWith(r.observer.metrics.genAITPOT.WithLabelValues(r.arrival.Operation, r.model), tpot, r.exemplar)
	}
	endStream(p.stream, record)

	r.mu.Lock()
	defer r.mu.Unlock()
	objective := r.objective()
	r.lateTTFT = r.lateTTFT || record.GetTtftMs() > stats.Milliseconds(objective.TTFT)
	r.lateITL = r.lateITL || objective.ITL > 0 && record.GetItlMs().GetP95() > stats.Milliseconds(objective.ITL)
	if r.shown == nil || record.GetTtftMs() > r.shown.record.GetTtftMs() {
		r.shown = p
	}
}
