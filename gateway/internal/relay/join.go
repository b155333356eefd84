package relay

import (
	"context"
	"net/http"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

// maxJoined bounds the tokens and log probabilities that a plain reply keeps in memory.
const maxJoined = 4 << 20

// joined is one answer's deltas so far.
type joined struct {
	batonv1.Choice
	text, reasoning strings.Builder
	arguments       [][]byte
}

func (j *joined) add(delta *batonv1.Delta) {
	j.text.WriteString(delta.GetText())
	j.reasoning.WriteString(delta.GetReasoning())
	j.TokenIds, j.Logprobs = append(j.TokenIds, delta.GetTokenIds()...), append(j.Logprobs, delta.GetLogprobs()...)
	for _, call := range delta.GetToolCalls() {
		if int(call.GetIndex()) == len(j.ToolCalls) {
			j.ToolCalls, j.arguments = append(j.ToolCalls, &batonv1.ToolCall{Id: call.GetId(), Name: call.GetName()}), append(j.arguments, nil)
		}
		j.arguments[call.GetIndex()] = append(j.arguments[call.GetIndex()], call.GetArguments()...)
	}
}

func (j *joined) finish(finish *batonv1.Finish) *batonv1.Choice {
	j.Index, j.FinishReason, j.Text, j.Reasoning = finish.GetIndex(), finish.GetReason(), j.text.String(), j.reasoning.String()
	for i, call := range j.ToolCalls {
		call.Arguments = string(j.arguments[i])
	}
	return &j.Choice
}

// Complete is Stream with the events joined.
func (r *Relay) Complete(ctx context.Context, request Request) (*batonv1.Completion, error) {
	completion := new(batonv1.Completion)
	var answers []joined
	kept := 0
	err := r.Stream(ctx, request, func(event *batonv1.Event, _ bool) error {
		if answers == nil {
			answers, completion.Choices = make([]joined, request.Answers()), make([]*batonv1.Choice, request.Answers())
		}
		if delta := event.GetDelta(); delta != nil {
			answers[delta.GetIndex()].add(delta)
			kept += 1 + len(delta.GetLogprobs())*int(1+request.Parameters.GetTopLogprobs())
			if kept > maxJoined {
				return &Error{Code: codes.InvalidArgument, Message: "the answers are too long for one reply; ask for a stream"}
			}
		}
		if finish := event.GetFinish(); finish != nil {
			completion.Choices[finish.GetIndex()] = answers[finish.GetIndex()].finish(finish)
			completion.RequestId, completion.Model, completion.Usage = event.GetRequestId(), event.GetModel(), finish.GetUsage()
			if int(finish.GetIndex()) < request.perPrompt() {
				completion.Record = finish.GetRecord()
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return completion, nil
}

// SetTiming tells in headers when a plain reply's first token came, and where that time went.
func SetTiming(header http.Header, record *batonv1.Record) {
	format := func(ms float64) string { return strconv.FormatFloat(ms, 'f', -1, 64) }
	header.Set("X-First-Token-Ms", format(record.GetTtftMs()))
	timings := []string{"ttft;dur=" + format(record.GetTtftMs())}
	for stage, ms := range stats.EachStage(record.GetStagesMs()) {
		timings = append(timings, stage+";dur="+format(ms))
	}
	header.Set("Server-Timing", strings.Join(timings, ", "))
}
