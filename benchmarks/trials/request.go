package main

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc"

	"github.com/baton/baton/benchmarks/internal/wait"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

const requestLimit = 10 * time.Minute

// reply is an answer as its client saw it.
type reply struct {
	first, last time.Duration // from the request's arrival
	firstTokens int           // in the first delta
	tokens      []int32
	text        []byte
	usage       *batonv1.Usage
	record      *batonv1.Record
}

func (r reply) ttftMS() float64 { return stats.Milliseconds(r.first) }

func (r reply) tokensPerSecond() float64 {
	return float64(len(r.tokens)-r.firstTokens) / (r.last - r.first).Seconds()
}

func greedy(output int) *batonv1.Parameters {
	return &batonv1.Parameters{MaxTokens: new(int32(output)), Temperature: new(0.0), IgnoreEos: true}
}

// generate counts from arrival, which is in the past if the sender is late.
func (f *fleet) generate(ctx context.Context, arrival time.Time, prompt []int32, output int) (reply, error) {
	return f.generateAnd(ctx, arrival, prompt, output, nil)
}

// generateAnd tells each, if set, how many tokens have come.
func (f *fleet) generateAnd(ctx context.Context, arrival time.Time, prompt []int32, output int, each func(tokens int) error) (reply, error) {
	ctx, cancel := context.WithTimeout(ctx, requestLimit)
	defer cancel()
	stream, err := f.client.GenerateStream(ctx, &batonv1.GenerateRequest{PromptTokenIds: prompt, Parameters: greedy(output)})
	if err != nil {
		return reply{}, err
	}
	return receive(stream, arrival, each)
}

// alone sends a request once the machine has settled.
func (f *fleet) alone(ctx context.Context, prompt []int32, output int) (reply, error) {
	if err := wait.Sleep(ctx, settle); err != nil {
		return reply{}, err
	}
	return f.generate(ctx, time.Now(), prompt, output)
}

func (f *fleet) chat(ctx context.Context, request *batonv1.ChatRequest) (reply, error) {
	ctx, cancel := context.WithTimeout(ctx, requestLimit)
	defer cancel()
	arrival := time.Now()
	stream, err := f.client.ChatStream(ctx, request)
	if err != nil {
		return reply{}, err
	}
	return receive(stream, arrival, nil)
}

func receive(stream grpc.ServerStreamingClient[batonv1.Event], arrival time.Time, each func(tokens int) error) (r reply, err error) {
	for {
		event, err := stream.Recv()
		switch {
		case errors.Is(err, io.EOF) && (r.record == nil || len(r.tokens) == 0):
			return r, errors.New("a stream ended without tokens or without its record")
		case errors.Is(err, io.EOF):
			return r, nil
		case err != nil:
			return r, err
		case event.GetFinish() != nil:
			r.usage, r.record = event.GetFinish().GetUsage(), event.GetFinish().GetRecord()
		}
		if tokens := event.GetDelta().GetTokenIds(); len(tokens) > 0 {
			r.last = time.Since(arrival)
			if len(r.tokens) == 0 {
				r.first, r.firstTokens = r.last, len(tokens)
			}
			r.tokens = append(r.tokens, tokens...)
			if each != nil {
				if err := each(len(r.tokens)); err != nil {
					return r, err
				}
			}
		}
		r.text = append(r.text, event.GetDelta().GetText()...)
	}
}

func seeded(seed, stream int) *rand.Rand { return rand.New(rand.NewPCG(uint64(seed), uint64(stream))) }

// words returns token ids that are plain text in a real model.
func words(random *rand.Rand, length int) []int32 {
	const first, count = 1000, 9000
	tokens := make([]int32, length)
	for i := range tokens {
		tokens[i] = first + random.Int32N(count)
	}
	return tokens
}

// fillBytes writes token ids that every sim profile has, eight from each draw.
func fillBytes(random *rand.Rand, tokens []int32) {
	var bits uint64
	for i := range tokens {
		if i%8 == 0 {
			bits = random.Uint64()
		}
		tokens[i], bits = int32(bits&0xff), bits>>8
	}
}
