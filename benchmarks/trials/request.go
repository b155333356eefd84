package main

import (
	"errors"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc"

	"github.com/baton/baton/benchmarks/load"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

const requestTimeout = 10 * time.Minute

// reply is an answer as its client saw it. Unlike a score.Sample, it keeps the tokens and the whole of Baton's record.
type reply struct {
	// first and last are the times from the request's arrival to its first and its last token.
	first, last time.Duration
	// firstTokens is how many tokens came in the first delta.
	firstTokens int
	tokens      []int32
	text        []byte
	usage       *batonv1.Usage
	record      *batonv1.Record
}

func (r reply) ttftMS() float64 { return stats.Milliseconds(r.first) }

func (r reply) tokensPerSecond() float64 {
	return float64(len(r.tokens)-r.firstTokens) / (r.last - r.first).Seconds()
}

// receive reads a stream into a reply. If onTokens is set, it is told after each delta how many tokens have come.
func receive(stream grpc.ServerStreamingClient[batonv1.Event], arrival time.Time, onTokens func(count int) error) (reply, error) {
	var r reply
	answer, err := load.Receive(stream, func(delta *batonv1.Delta) error {
		r.text = append(r.text, delta.GetText()...)
		tokens := delta.GetTokenIds()
		if len(tokens) == 0 {
			return nil
		}
		r.last = time.Since(arrival)
		if len(r.tokens) == 0 {
			r.first = r.last
			r.firstTokens = len(tokens)
		}
		r.tokens = append(r.tokens, tokens...)
		if onTokens == nil {
			return nil
		}
		return onTokens(len(r.tokens))
	})
	r.usage = answer.Usage
	r.record = answer.Record
	if err == nil && (r.record == nil || len(r.tokens) == 0) {
		err = errors.New("a stream ended without tokens or without its record")
	}
	return r, err
}

func seeded(seed, stream int) *rand.Rand { return rand.New(rand.NewPCG(uint64(seed), uint64(stream))) }

// wordTokens returns random token ids that are plain text in a real model.
func wordTokens(random *rand.Rand, length int) []int32 {
	const first, count = 1000, 9000
	tokens := make([]int32, length)
	for i := range tokens {
		tokens[i] = first + random.Int32N(count)
	}
	return tokens
}

// byteTokens returns random token ids below 256, which every sim profile has. It takes eight from each draw, to spare the CPU.
func byteTokens(random *rand.Rand, length int) []int32 {
	tokens := make([]int32, length)
	var bits uint64
	for i := range tokens {
		if i%8 == 0 {
			bits = random.Uint64()
		}
		tokens[i] = int32(bits & 0xff)
		bits >>= 8
	}
	return tokens
}
