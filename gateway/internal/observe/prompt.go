package observe

import (
	"slices"
	"time"

	"go.opentelemetry.io/otel/trace"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/telemetry/stats"
)

// stripValues bounds what is kept of one request's gaps.
const stripValues = 240

// Prompt is one prompt of a request, from its first token on. It is for one goroutine, and does nothing if it is nil.
type Prompt struct {
	request *Request
	series  *series
	stream  trace.Span
	// uncounted is the prompt's length, until its cache hits are known.
	uncounted int32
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
	now, s := time.Now(), r.observer.seriesOf(r.labels(record.GetRoute()))
	s.ttft.observe(now, record.GetTtftMs()/1000, r)
	s.genAITTFT.observe(now, record.GetTtftMs()/1000, r)
	for stage, ms := range stats.EachStage(record.GetStagesMs()) {
		s.stages[stage].observe(now, ms/1000, r)
	}
	s.mu.Lock()
	s.firsts.add(now, policy.NewFirstToken(record, promptTokens))
	s.mu.Unlock()
	p := &Prompt{request: r, series: s, stream: r.traceStages(record), uncounted: int32(promptTokens)}
	p.countCache(record.GetCache())
	return p
}

// countCache counts once. A server may tell its hits only with the last token.
func (p *Prompt) countCache(hits *batonv1.CacheHits) {
	if s := p.series; hits != nil && p.uncounted > 0 {
		add(s.memory, hits.GetMemoryTokens())
		add(s.disk, hits.GetDiskTokens())
		add(s.peer, hits.GetPeerTokens())
		add(s.miss, p.uncounted-stats.Cached(hits))
		p.uncounted = 0
	}
}

// Gap takes in the wait for a later token, which came now.
func (p *Prompt) Gap(now time.Time, gap time.Duration) {
	if p == nil {
		return
	}
	p.series.itl.observe(now, gap.Seconds(), p.request)
	p.series.mu.Lock()
	p.series.gaps.add(now, gap)
	p.series.mu.Unlock()
}

// End takes its last record, and all its gaps.
func (p *Prompt) End(record *batonv1.Record, gaps []time.Duration) {
	if p == nil {
		return
	}
	p.countCache(record.GetCache())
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
		now, tpot := time.Now(), sum.Seconds()/float64(len(gaps))
		p.series.tpot.observe(now, tpot, r)
		p.series.genAITPOT.observe(now, tpot, r)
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
