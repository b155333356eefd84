package load

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/openaiclient"
	"github.com/baton/baton/services/telemetry/stats"
)

func (send call) within(ctx context.Context, timeout time.Duration) (openaiclient.Answer, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errTimeout)
	defer cancel()
	return send(ctx)
}

var errTimeout = errors.New("no whole answer within --timeout")

func measure(ctx context.Context, send call, r workload.Request, arrival time.Time, timeout time.Duration) score.Sample {
	answer, err := send.within(ctx, timeout)
	s := score.Sample{Input: r.Input, Asked: r.Output, Output: len(answer.Chunks), Chunks: len(answer.Chunks), Total: stats.Milliseconds(time.Since(arrival))}
	if err != nil {
		s.Error = err.Error()
		return s
	}
	s.Uncounted = answer.Usage.GetCompletionTokens() <= 0
	if !s.Uncounted {
		s.Input, s.Output, s.Cached = int(answer.Usage.GetPromptTokens()), int(answer.Usage.GetCompletionTokens()), int(answer.Usage.GetCachedTokens())
	}
	first, last := answer.Chunks[0], answer.Chunks[len(answer.Chunks)-1]
	s.TTFT, s.Total = stats.Milliseconds(first.Sub(arrival)), stats.Milliseconds(last.Sub(arrival))
	if s.Output > 1 {
		s.TPOT = stats.Milliseconds(last.Sub(first) / time.Duration(s.Output-1))
	}
	s.Gaps = answer.Gaps()
	if len(s.Gaps) > 0 {
		s.WorstGap = stats.Milliseconds(slices.Max(s.Gaps))
	}
	if record := answer.Record; record != nil {
		s.Route, s.Stages, s.Import, s.KVBytes = record.GetRoute(), record.GetStagesMs(), record.ImportMs, record.GetKvBytes()
		s.Joules, s.Simulated = record.EnergyJoules, record.GetSimulated()
	}
	return s
}
