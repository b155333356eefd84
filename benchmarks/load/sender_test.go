package load

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/openaiclient"
	"github.com/baton/baton/services/term/progress"
	"github.com/baton/baton/services/testkit"
)

// turnOf returns a turn whose prompt's length is its name in a test.
func turnOf(conversation, name int, think time.Duration, after ...int) workload.Request {
	return workload.Request{Conversation: conversation, Input: name, Think: think, After: after}
}

// sendTurns sends one conversation at a time. The function serve stands for the server.
func sendTurns(ctx context.Context, s *sender, serve func(name int) error, turns ...workload.Request) ([]score.Sample, error) {
	s.timeout = testkit.Patience
	s.prepare = func(r workload.Request) call {
		return func(context.Context) (openaiclient.Answer, error) {
			err := serve(r.Input)
			return openaiclient.Answer{Chunks: []time.Time{time.Now()}}, err
		}
	}
	loop := Loop{Requests: len(workload.Starts(turns)), Concurrency: 1}
	return s.all(ctx, loop, turns, progress.Display{}.Count("", len(turns), "requests"))
}

func TestATurnFollowsAllThatItWaitsForEvenIfTheyFail(t *testing.T) {
	// The two sub-agents' turns can only end if they are in flight together.
	meeting := make(chan struct{})
	serve := func(name int) error {
		switch name {
		case 1:
			meeting <- struct{}{}
		case 2:
			<-meeting
			return errors.New("too long")
		}
		return nil
	}
	const think = 5 * time.Millisecond
	turns := []workload.Request{turnOf(1, 0, 0), turnOf(1, 1, think, 1), turnOf(1, 2, 2*think, 2), turnOf(1, 3, think, 1, 2), turnOf(2, 4, 0)}
	samples := testkit.Must(sendTurns(t.Context(), new(sender), serve, turns...))
	if len(samples) != len(turns) || samples[2].Error == "" || samples[4].Conversation != 2 || samples[4].Scheduled < samples[3].Scheduled {
		t.Fatalf("the samples are %+v", samples)
	}
	for i, turn := range turns {
		for _, back := range turn.After {
			const rounding = 0.01
			if before := samples[i-back]; samples[i].Scheduled+rounding < before.Scheduled+before.Total+1000*turn.Think.Seconds() {
				t.Errorf("%+v came too soon after %+v", samples[i], before)
			}
		}
	}
}

func TestNoTurnIsSentAfterTheDuration(t *testing.T) {
	turns := []workload.Request{turnOf(1, 0, 0), turnOf(1, 1, 0, 1), turnOf(1, 2, 2*time.Hour, 1), turnOf(1, 3, 0, 1)}
	samples := testkit.Must(sendTurns(t.Context(), &sender{duration: time.Hour}, func(int) error { return nil }, turns...))
	if len(samples) != 2 {
		t.Errorf("the samples are %+v", samples)
	}
}

func TestAnInterruptedConversationKeepsItsFinishedTurns(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	serve := func(name int) error {
		if name == 1 {
			interrupt()
		}
		return nil
	}
	samples, err := sendTurns(ctx, new(sender), serve, turnOf(1, 0, 0), turnOf(1, 1, 0, 1), turnOf(1, 2, time.Hour, 2))
	if !errors.Is(err, context.Canceled) || len(samples) != 1 {
		t.Errorf("the samples are %+v, with the error %v", samples, err)
	}
}
