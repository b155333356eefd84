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

// call sends a request that has been prepared. Its error is a requestError.
type call func(context.Context) (openaiclient.Answer, error)

var errTimeout = errors.New("no whole answer within --timeout")

func (send call) withTimeout(ctx context.Context, timeout time.Duration) (openaiclient.Answer, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errTimeout)
	defer cancel()
	return send(ctx)
}

// requestError says why a request failed, in words that are safe to show and to store.
type requestError struct {
	message string
	// permanent is set if every other request would fail in the same way.
	permanent bool
	// noRoute is set if the server does not have the route.
	noRoute bool
}

func (e requestError) Error() string { return e.message }

// measure sends a request and returns its sample. A failure is part of the sample.
func measure(ctx context.Context, send call, r workload.Request, d Dispatch, timeout time.Duration) score.Sample {
	answer, err := send.withTimeout(ctx, timeout)
	s := score.Sample{
		Scheduled: stats.Milliseconds(d.Scheduled), Late: stats.Milliseconds(d.Late), Total: stats.Milliseconds(time.Since(d.Arrival)),
		Input: r.Input, Asked: r.Output, Output: len(answer.Chunks), Chunks: len(answer.Chunks), Conversation: r.Conversation,
	}
	if err != nil {
		s.Error = err.Error()
		return s
	}
	s.Uncounted = answer.Usage.GetCompletionTokens() <= 0
	if !s.Uncounted {
		s.Input = int(answer.Usage.GetPromptTokens())
		s.Output = int(answer.Usage.GetCompletionTokens())
		s.Cached = int(answer.Usage.GetCachedTokens())
	}
	first, last := answer.Chunks[0], answer.Chunks[len(answer.Chunks)-1]
	s.TTFT = stats.Milliseconds(first.Sub(d.Arrival))
	s.Total = stats.Milliseconds(last.Sub(d.Arrival))
	if s.Output > 1 {
		s.TPOT = stats.Milliseconds(last.Sub(first) / time.Duration(s.Output-1))
	}
	s.Gaps = answer.Gaps()
	if len(s.Gaps) > 0 {
		s.WorstGap = stats.Milliseconds(slices.Max(s.Gaps))
	}
	if record := answer.Record; record != nil {
		s.Route = record.GetRoute()
		s.Stages = record.GetStagesMs()
		s.Import = record.ImportMs
		s.KVBytes = record.GetKvBytes()
		s.Joules = record.EnergyJoules
		s.Simulated = record.GetSimulated()
	}
	return s
}
