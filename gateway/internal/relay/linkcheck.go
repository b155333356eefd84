package relay

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/status"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	// checkTokens gives a hand-off one whole block and one short block.
	checkTokens = kvtransfer.BlockTokens + 9
	// checkLimit is for one link, and allows for a wait in the workers' queues.
	checkLimit = time.Minute
)

// LinkChecker tests the network between the gateway and the workers, for the operator.
type LinkChecker struct{ Relay *Relay }

// CheckAll emits a result for the gateway's link to each worker, and then for each pair of a decode and a prefill worker of one model.
// It dials only the addresses that workers have announced.
func (c LinkChecker) CheckAll(ctx context.Context, emit func(*batonv1.LinkCheck) error) error {
	workers := slices.DeleteFunc(c.Relay.config.Registry.Workers(), func(w *batonv1.Worker) bool { return w.GetDraining() != "" })
	for _, w := range workers {
		if err := emit(c.check(ctx, nil, w)); err != nil {
			return err
		}
	}
	for _, decoder := range workers {
		for _, prefiller := range workers {
			isPair := decoder.GetRole() == roles.Decode && prefiller.GetRole() == roles.Prefill && decoder.GetModel() == prefiller.GetModel()
			if !isPair {
				continue
			}
			if err := emit(c.check(ctx, decoder, prefiller)); err != nil {
				return err
			}
		}
	}
	return nil
}

// check tests one link. from is nil for the gateway.
func (c LinkChecker) check(ctx context.Context, from, to *batonv1.Worker) *batonv1.LinkCheck {
	ctx, cancel := context.WithTimeout(ctx, checkLimit)
	defer cancel()
	result := &batonv1.LinkCheck{From: from.GetId(), To: to.GetId(), Address: to.GetAddress()}
	var err error
	if from == nil {
		err = c.checkPing(ctx, to, result)
	} else {
		err = c.checkPair(ctx, from, to, result)
	}
	if err != nil {
		result.Error = status.Convert(err).Message()
	}
	return result
}

func (c LinkChecker) checkPing(ctx context.Context, w *batonv1.Worker, result *batonv1.LinkCheck) error {
	// The first ping may have to connect, so the second gives the round trip.
	for range 2 {
		started := time.Now()
		if _, err := c.Relay.config.Workers.Ping(ctx, w); err != nil {
			return err
		}
		result.RoundTripMs = new(stats.Milliseconds(time.Since(started)))
	}
	return nil
}

func (c LinkChecker) checkPair(ctx context.Context, decoder, prefiller *batonv1.Worker, result *batonv1.LinkCheck) error {
	config := c.Relay.config
	if mismatch := kvtransfer.Compatible(prefiller.GetFingerprint(), decoder.GetFingerprint()); mismatch != nil {
		pairs := func(w *batonv1.Worker) bool {
			return kvtransfer.Compatible(prefiller.GetFingerprint(), w.GetFingerprint()) == nil
		}
		if !slices.ContainsFunc(config.Registry.Decoders(decoder.GetModel()), pairs) {
			return fmt.Errorf("it pairs with no decode worker: %w", mismatch)
		}
		result.Skipped = mismatch.Error()
		return nil
	}
	if _, err := config.Workers.Ping(ctx, decoder); err != nil {
		result.Skipped = "the gateway does not reach " + decoder.GetId()
		return nil //nolint:nilerr // The check of the gateway's own link has reported this error.
	}
	speed, err := config.Workers.MeasureLink(ctx, decoder, prefiller)
	if err != nil {
		return err
	}
	result.RoundTripMs = &speed.RoundTripMs
	result.BytesPerSecond = &speed.BytesPerSecond

	result.HandOff, err = c.handOff(ctx, decoder, prefiller)
	if reasons := result.GetHandOff().GetFallbacks(); err == nil && len(reasons) > 0 {
		return fmt.Errorf("the hand-off failed: %s", strings.Join(reasons, "; "))
	}
	return err
}

// handOff serves a short split request on exactly these two workers, and returns its record.
func (c LinkChecker) handOff(ctx context.Context, decoder, prefiller *batonv1.Worker) (handOffRecord *batonv1.Record, err error) {
	tokens := min(checkTokens, decoder.GetCapacity().GetContextTokens(), prefiller.GetCapacity().GetContextTokens())
	asked := api.Request{
		Model:      decoder.GetModel(),
		Prompts:    []*batonv1.Prompt{{TokenIds: slices.Repeat([]int32{'a'}, int(tokens))}},
		Parameters: &batonv1.Parameters{MaxTokens: new(int32(1))},
		// A new salt keeps every cache from answering in the prefill worker's place.
		CacheHints: &batonv1.CacheHints{CacheSalt: api.NewID()},
	}
	caller := api.CallerOf(ctx)
	caller.Arrived = time.Now()
	caller.Permit, err = c.Relay.config.Admission.Admit(caller.Account)
	if err != nil {
		return nil, err
	}
	defer caller.Permit.Close()
	ctx, admitted, release, err := c.Relay.admit(caller.Attach(ctx), asked, nil)
	if err != nil {
		return nil, err
	}
	defer release()
	pinned := *admitted
	pinned.pinnedTo = []string{prefiller.GetIncarnation(), decoder.GetIncarnation()}
	pinned.split = route.Always

	out := newOutput(&pinned, func(event *api.Event, _ bool) error {
		if finish := event.GetFinish(); finish != nil {
			handOffRecord = finish.GetRecord()
		}
		return nil
	}, 0)
	defer out.close()
	err = c.Relay.generate(ctx, &pinned, target{Fallback: pinned.targets[0], serveLate: true}, out)
	return handOffRecord, err
}
