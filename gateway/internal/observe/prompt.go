package observe

import (
	"slices"
	"time"

	"go.opentelemetry.io/otel/trace"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	// maxGapValues bounds how many values describe one request's gaps in the console.
	maxGapValues = 240
	// All streams of a model and class share a lock, so each hands its gaps over in batches of at most so many, or so much time.
	batchGaps = 16
	batchTime = 500 * time.Millisecond
)

// Prompt is one prompt of a request, from its first token on. It is for one goroutine. Its methods do nothing if it is nil.
type Prompt struct {
	request *Request
	series  *seriesMetrics
	// stream is the span from the first token to the last. It is nil if the trace is not recorded.
	stream trace.Span
	// uncountedTokens is the prompt's length, until its cache hits are known and counted.
	uncountedTokens int32
	// The first batched of batch are not in the request's time series yet, and add up to batchedTime.
	batch       [batchGaps]time.Duration
	batched     int
	batchedTime time.Duration

	// End sets the rest. Each of worstGapsMs is the longest of gapsPerValue consecutive gaps.
	record       *batonv1.Record
	worstGapsMs  []float32
	gapsPerValue int32
}

// countCache counts the prompt's cache hits the first time that they are known. An external engine may tell them only at the end.
func (p *Prompt) countCache(hits *batonv1.CacheHits) {
	if s := p.series; hits != nil && p.uncountedTokens > 0 {
		add(s.memory, hits.GetMemoryTokens())
		add(s.disk, hits.GetDiskTokens())
		add(s.peer, hits.GetPeerTokens())
		add(s.miss, p.uncountedTokens-stats.Cached(hits))
		p.uncountedTokens = 0
	}
}

// Gap counts the wait for a token after the first, which arrived now.
func (p *Prompt) Gap(now time.Time, gap time.Duration) {
	if p == nil {
		return
	}
	// Duration.Seconds would take two more divisions, for each token.
	p.series.itl.observe(now, float64(gap)/float64(time.Second), p.request)
	p.batch[p.batched] = gap
	p.batched++
	p.batchedTime += gap
	if p.batched == batchGaps || p.batchedTime >= batchTime {
		p.handOverGaps(now)
	}
}

func (p *Prompt) handOverGaps(now time.Time) {
	p.request.timeSeries.addGaps(now, p.batch[:p.batched])
	p.batched = 0
	p.batchedTime = 0
}

// End takes the prompt's final record and all its gaps.
func (p *Prompt) End(record *batonv1.Record, gaps []time.Duration) {
	if p == nil {
		return
	}
	p.countCache(record.GetCache())
	r := p.request
	p.record = record
	p.gapsPerValue = int32(max(1, (len(gaps)+maxGapValues-1)/maxGapValues))
	p.worstGapsMs = make([]float32, 0, min(len(gaps), maxGapValues))
	for run := range slices.Chunk(gaps, int(p.gapsPerValue)) {
		p.worstGapsMs = append(p.worstGapsMs, float32(stats.Milliseconds(slices.Max(run))))
	}
	var sum time.Duration
	for _, gap := range gaps {
		sum += gap
	}
	if len(gaps) > 0 {
		now := time.Now()
		p.handOverGaps(now)
		tpot := sum.Seconds() / float64(len(gaps))
		p.series.tpot.observe(now, tpot, r)
		p.series.genAITPOT.observe(now, tpot, r)
	}
	endStreamSpan(p.stream, record)

	r.mu.Lock()
	defer r.mu.Unlock()
	r.deviceMs += record.GetDeviceMs()
	objective := r.objective()
	r.lateTTFT = r.lateTTFT || record.GetTtftMs() > stats.Milliseconds(objective.TTFT)
	r.lateITL = r.lateITL || objective.ITL > 0 && record.GetItlMs().GetP95() > stats.Milliseconds(objective.ITL)
	if r.slowest == nil || record.GetTtftMs() > r.slowest.record.GetTtftMs() {
		r.slowest = p
	}
}
