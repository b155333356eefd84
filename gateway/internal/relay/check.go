package relay

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/status"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	// checkTokens give a hand-off a whole block and a short one.
	checkTokens = kvtransfer.BlockTokens + 9
	// checkLimit is for one link, and allows for a queue.
	checkLimit = time.Minute
)

// CheckLinks tries the gateway's link to each worker, and then each pair of one model. It dials only what workers have announced.
func (r *Relay) CheckLinks(ctx context.Context, emit func(*batonv1.LinkCheck) error) error {
	workers := slices.DeleteFunc(r.Fleet.Workers(), func(w *batonv1.Worker) bool { return w.GetDraining() != "" })
	check := func(from, to *batonv1.Worker, try func(context.Context, *batonv1.LinkCheck) error) error {
		result := &batonv1.LinkCheck{From: from.GetId(), To: to.GetId(), Address: to.GetAddress()}
		ctx, cancel := context.WithTimeout(ctx, checkLimit)
		defer cancel()
		if err := try(ctx, result); err != nil {
			result.Error = status.Convert(err).Message()
		}
		return emit(result)
	}
	for _, w := range workers {
		if err := check(nil, w, func(ctx context.Context, result *batonv1.LinkCheck) error { return r.checkReach(ctx, w, result) }); err != nil {
			return err
		}
	}
	for _, decoder := range workers {
		for _, prefiller := range workers {
			if decoder.GetRole() != roles.Decode || prefiller.GetRole() != roles.Prefill || decoder.GetModel() != prefiller.GetModel() {
				continue
			}
			err := check(decoder, prefiller, func(ctx context.Context, result *batonv1.LinkCheck) error {
				return r.checkPair(ctx, prefiller, decoder, result)
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *Relay) checkReach(ctx context.Context, w *batonv1.Worker, result *batonv1.LinkCheck) error {
	// The first may have to connect.
	for range 2 {
		started := time.Now()
		if _, err := r.Workers.Ping(ctx, Peer(w)); err != nil {
			return err
		}
		result.RoundTripMs = new(stats.Milliseconds(time.Since(started)))
	}
	return nil
}

func (r *Relay) checkPair(ctx context.Context, prefiller, decoder *batonv1.Worker, result *batonv1.LinkCheck) error {
	if mismatch := kvtransfer.Compatible(prefiller.GetFingerprint(), decoder.GetFingerprint()); mismatch != nil {
		pairs := func(w *batonv1.Worker) bool {
			return kvtransfer.Compatible(prefiller.GetFingerprint(), w.GetFingerprint()) == nil
		}
		if !slices.ContainsFunc(r.Fleet.Decoders(decoder.GetModel()), pairs) {
			return fmt.Errorf("it pairs with no decode worker: %w", mismatch)
		}
		result.Skipped = mismatch.Error()
		return nil
	}
	if _, err := r.Workers.Ping(ctx, Peer(decoder)); err != nil {
		result.Skipped = "the gateway does not reach " + decoder.GetId()
		return nil
	}
	conn, release, err := r.Workers.Get(Peer(decoder))
	if err != nil {
		return err
	}
	defer release()
	speed, err := batonv1.NewPeerServiceClient(conn).MeasureLink(ctx, &batonv1.MeasureLinkRequest{Address: prefiller.GetAddress(), Incarnation: prefiller.GetIncarnation()})
	if err != nil {
		return err
	}
	result.RoundTripMs, result.BytesPerSecond = &speed.RoundTripMs, &speed.BytesPerSecond

	tokens := min(checkTokens, decoder.GetCapacity().GetContextTokens(), prefiller.GetCapacity().GetContextTokens())
	request := Request{
		Model: decoder.GetModel(), Prompts: []*batonv1.Prompt{{TokenIds: slices.Repeat([]int32{'a'}, int(tokens))}},
		// The salt keeps every cache out of it.
		Parameters: &batonv1.Parameters{MaxTokens: new(int32(1))}, CacheHints: &batonv1.CacheHints{CacheSalt: newID()},
	}
	caller := CallerOf(ctx)
	caller.Arrived = time.Now()
	err = r.admit(caller.Attach(ctx), request, nil, func(ctx context.Context, a *admitted) error {
		a.only, a.split, a.objective.OnMiss = []string{prefiller.GetIncarnation(), decoder.GetIncarnation()}, route.Always, policy.Serve
		out := &output{request: a, unfinished: 1, emit: func(event *batonv1.Event, _ bool) error {
			if finish := event.GetFinish(); finish != nil {
				result.HandOff = finish.GetRecord()
			}
			return nil
		}}
		defer out.close()
		return a.generate(ctx, a.Model, out)
	})
	if reasons := result.GetHandOff().GetFallbacks(); err == nil && len(reasons) > 0 {
		return fmt.Errorf("the hand-off failed: %s", strings.Join(reasons, "; "))
	}
	return err
}
