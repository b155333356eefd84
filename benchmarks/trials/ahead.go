package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/benchmarks/internal/wait"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	// A speech is spokenPhrases of phraseWords each, with phraseTime between them: 300 tokens in five seconds.
	spokenPhrases, phraseWords = 50, 6
	phraseTime                 = 100 * time.Millisecond
	aheadRounds, otherStreams  = 5, 2
)

// spokenWords are one token each, after a space.
var spokenWords = strings.Fields(`the a and to of in that we you it was for on are with they be at one have this from or had by word but
	what some can out other were all there when up use your how said an each she which do their time if will way about many then them write`)

// aheadTrial compares a message that is prefilled while it is spoken with one that is sent at its end: alone, and beside other streams.
func aheadTrial(ctx context.Context, e *env) error {
	f, err := startFleet(ctx, e.baton, e.realFlags())
	if err != nil {
		return err
	}
	defer f.stop()
	rounds := aheadRounds * e.repeats
	r := newReport("ahead: %d tokens spoken over %s; medians (quartiles) of %d rounds\n%s: %s",
		spokenPhrases*phraseWords, spokenPhrases*phraseTime, rounds, e.model, f.placements())
	for _, streams := range []int{0, otherStreams} {
		var atEnd, ahead series
		var gaps []time.Duration
		for round := range rounds {
			random := seeded(round, streams)
			_, err := besideStreams(ctx, f, random, streams, func() error {
				sent, err := f.chat(ctx, spokenChat(strings.Join(speech(random), "")))
				atEnd = append(atEnd, sent)
				return err
			})
			if err != nil {
				return err
			}
			duringSpeech, err := besideStreams(ctx, f, random, streams, func() error {
				spoken, err := speak(ctx, f, speech(random))
				ahead = append(ahead, spoken)
				return err
			})
			if err != nil {
				return err
			}
			gaps = append(gaps, duringSpeech...)
		}
		r.row("Other streams", "%d", streams)
		r.row("  TTFT, sent at the end (ms)", "%s", atEnd.describe())
		r.row("  TTFT from the commit (ms)", "%s", ahead.describe())
		r.ratios("  From the commit ÷ sent at the end", ahead.ttfts(), atEnd.ttfts(), atMost(0.2))
		if streams > 0 {
			objective := policy.Objectives{}.Of(policy.Interactive).ITL
			r.ratio("  Their p95 ITL meanwhile (ms)", stats.Percentiles(gaps).GetP95(), atMost(stats.Milliseconds(objective)))
		}
	}
	return r.print()
}

func speech(random *rand.Rand) []string {
	phrases := make([]string, spokenPhrases)
	for i := range phrases {
		for range phraseWords {
			phrases[i] += " " + spokenWords[random.IntN(len(spokenWords))]
		}
	}
	return phrases
}

func spokenChat(text string) *batonv1.ChatRequest {
	return &batonv1.ChatRequest{
		Messages:   []*batonv1.ChatMessage{{Role: "user", Content: text}},
		Parameters: &batonv1.Parameters{MaxTokens: new(int32(4)), Temperature: new(0.0), IgnoreEos: true},
	}
}

// speak commits together with the last phrase, so that the phrase is not prefilled. A recognizer would wait for a silence first.
func speak(ctx context.Context, f *fleet, phrases []string) (reply, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stream, err := f.client.ChatAhead(ctx)
	if err != nil {
		return reply{}, err
	}
	// If a send fails, the receive says why.
	_ = stream.Send(&batonv1.ChatUpdate{Kind: &batonv1.ChatUpdate_Start{Start: spokenChat("")}})
	started := time.Now()
	for i, phrase := range phrases {
		if err := wait.Sleep(ctx, time.Until(started.Add(time.Duration(i+1)*phraseTime))); err != nil {
			return reply{}, err
		}
		_ = stream.Send(&batonv1.ChatUpdate{Kind: &batonv1.ChatUpdate_Append{Append: phrase}})
	}
	committed := time.Now()
	_ = stream.Send(&batonv1.ChatUpdate{Kind: &batonv1.ChatUpdate_Commit{Commit: &batonv1.Commit{}}})
	return receive(stream, committed, nil)
}

// besideStreams runs measure while so many streams generate, and returns the gaps between their tokens during it.
func besideStreams(ctx context.Context, f *fleet, random *rand.Rand, streams int, measure func() error) ([]time.Duration, error) {
	if err := f.awaitIdle(ctx); err != nil {
		return nil, err
	}
	const promptTokens, outputTokens = 32, 4096
	streaming, stop := context.WithCancel(ctx)
	var group errgroup.Group
	arrivals := make([][]time.Time, streams)
	for i := range streams {
		prompt := wordTokens(random, promptTokens)
		group.Go(func() error {
			_, err := f.generate(streaming, time.Now(), prompt, outputTokens, func(int) error {
				arrivals[i] = append(arrivals[i], time.Now())
				return nil
			})
			if status.Code(err) == codes.Canceled {
				return nil
			}
			return err
		})
	}
	err := wait.Sleep(ctx, settleTime)
	started := time.Now()
	if err == nil {
		err = measure()
	}
	stop()
	err = errors.Join(err, group.Wait())

	var gaps []time.Duration
	for _, times := range arrivals {
		times = slices.DeleteFunc(times, func(at time.Time) bool { return at.Before(started) })
		for i := 1; i < len(times); i++ {
			gaps = append(gaps, times[i].Sub(times[i-1]))
		}
	}
	return gaps, err
}
