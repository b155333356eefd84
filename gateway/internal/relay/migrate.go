package relay

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/route"
)

const (
	// migrationPingLimit is short, because the stream's tokens may wait while the gateway pings its next worker.
	migrationPingLimit = 500 * time.Millisecond
	// copyLimit bounds a live migration, which holds a slot on its target all along.
	copyLimit = 10 * time.Second
)

// These end an attempt that the gateway gives up for a migration. The router's next placement is then on the new worker.
var (
	errDraining  = &api.Error{Code: codes.Unavailable, Message: "it is draining"}
	errMovedBack = errors.New("the stream moves back from a borrowed worker")
)

// migrationState is where a live migration stands. worker.proto lists its messages.
//
//	staying ── SaveKV ──▶ saving ── Saved ──▶ copying ── Ready ──▶ stopping ── Saved ──▶ the next attempt
type migrationState int

const (
	staying migrationState = iota
	// saving means that the source is putting the stream's KV into its block store.
	saving
	// copying means that the target is fetching and importing those blocks.
	copying
	// stopping means that the source has been told to stop.
	stopping
)

// migrator moves one attempt's prompt to another worker: off a worker that drains, or back from a worker that prompts need.
//
// It migrates live where it can, so that the stream goes on while its KV is copied. Otherwise the prompt leaves a draining worker at once,
// and the next worker fetches or computes its KV. A prompt tries one live migration for each attempt, and stays if that fails.
type migrator struct {
	config  *Config
	router  *router
	attempt *attempt

	state migrationState
	// target is set unless the state is staying, and standby from copying on.
	target  *placement
	standby *standby
	began   time.Time
	// tried is set once a live migration has begun.
	tried bool
	// checked is when a move back was last considered.
	checked time.Time
	// tokensAtLeaving counts the prompt's tokens as of the latest Leaving.
	tokensAtLeaving int
}

func (m *migrator) source() *batonv1.Worker { return m.attempt.placed.decoder() }

// mayMigrateLive reports whether the stream is one that can move live, to a worker that can take it.
func (m *migrator) mayMigrateLive() bool {
	gen := m.router.gen
	streaming := gen.timeline.Tokens() > m.attempt.tokensAtStart
	return streaming && !m.tried && m.source().GetMigratesLive() && len(gen.choices) == 1 && m.config.Retry.MayResume(gen.timeline.Tokens())
}

// afterToken follows each token. It is also where a live migration goes on, so that the source stops right after a step.
func (m *migrator) afterToken() {
	switch {
	case m.state == staying:
		if m.config.Registry.Lends && !m.router.triedMoveBack {
			m.considerMovingBack()
		}
	case m.state == stopping:
	case time.Since(m.began) > copyLimit:
		m.abandon()
	case m.state == copying && m.standby.hasAnswered():
		// A draining worker has to be left even if the target must compute some of the KV again.
		if m.standby.call == nil || !m.standby.complete && !m.attempt.draining {
			m.abandon()
			return
		}
		m.state = stopping
		m.attempt.askToSave(true)
	}
}

func (m *migrator) considerMovingBack() {
	if m.checked.IsZero() {
		m.checked = time.Now()
	}
	if time.Since(m.checked) < route.MoveBackInterval || !m.mayMigrateLive() {
		return
	}
	m.checked = time.Now()
	if target := m.router.chooseMoveBack(m.source()); target != nil {
		m.beginLive(target)
	}
}

func (m *migrator) beginLive(target *placement) {
	m.state = saving
	m.target = target
	m.began = time.Now()
	m.tried = true
	m.attempt.askToSave(false)
}

// saved follows the source's Saved message. It returns an error when the attempt has to end, for the target to take over.
func (m *migrator) saved(ctx context.Context) error {
	switch m.state {
	case saving:
		m.state = copying
		m.target.input = m.input()
		m.standby = openStandby(ctx, m.config, m.target.decoder(), decodeStart(m.router.gen, m.target, firstFlow(m.router.gen)))
	case stopping:
		m.state = staying
		m.target.standby = m.standby.call
		m.router.migration = m.target
		if m.attempt.draining {
			return m.attempt.fail(ctx, errDraining)
		}
		return errMovedBack
	default:
		// The migration was abandoned while the source was saving.
	}
	return nil
}

// input returns what the next worker needs to go on from here.
func (m *migrator) input() *input {
	gen := m.router.gen
	in := *gen.input()
	// A worker that has not generated a token may still be waiting for the prompt's KV itself.
	if gen.lastDecoder == m.source() {
		in.kvSource = m.source()
	}
	return &in
}

// leaving follows a draining worker's request to move the prompt, before or after its first token.
// It returns an error when the attempt has to end, because another worker will take the prompt over.
func (m *migrator) leaving(ctx context.Context) error {
	m.attempt.draining = true
	tokens := m.router.gen.timeline.Tokens()
	stalled := tokens == m.tokensAtLeaving
	m.tokensAtLeaving = tokens
	// A live migration needs the source to keep stepping. A stream that has stalled loses nothing by leaving at once.
	if m.state != staying && !stalled || !m.config.Retry.MayResume(tokens) {
		return nil
	}
	if m.state == stopping {
		// The source may have stopped already, so there is no way back.
		return m.saved(ctx)
	}
	m.abandon()

	target := m.chooseSuccessor()
	switch {
	case target == nil:
	case m.mayMigrateLive() && target.input.resumeRules.CanMigrateLiveTo(target.decoder()):
		m.beginLive(target)
	case takesWork(ctx, m.config, target.decoder()):
		m.router.migration = target
		return m.attempt.fail(ctx, errDraining)
	default:
		target.release()
	}
	return nil
}

// chooseSuccessor returns a place on a worker that can take the prompt over from a draining one at no loss, or nil if there is none.
func (m *migrator) chooseSuccessor() *placement {
	in := m.input()
	excluded := append(m.config.Registry.Suspects(), m.source().GetIncarnation())
	needs := m.router.describe(in)
	allowed := func(c *route.Candidate) bool {
		return !slices.Contains(excluded, c.GetIncarnation()) && in.resumeRules.ShouldMigrateTo(c.Worker, c.HasFreeSlot(needs))
	}
	// The TTFT objective is not checked again. The request has been accepted, and staying would only get it cut off when the drain ends.
	placed, err := m.router.choose(in, constraints{allowed: allowed})
	if err != nil {
		return nil
	}
	return placed
}

// abandon ends any live migration under way, and frees its target.
func (m *migrator) abandon() {
	if m.state == staying {
		return
	}
	if m.standby != nil {
		m.standby.close()
		m.standby = nil
	}
	m.target.release()
	m.state = staying
}

// takesWork asks the worker itself, because its latest presence may be a second old, and workers are often stopped together.
func takesWork(ctx context.Context, config *Config, w *batonv1.Worker) bool {
	presence, err := ping(ctx, config.Workers, w, migrationPingLimit)
	if err != nil && ctx.Err() == nil {
		config.Registry.Suspect(w.GetIncarnation(), err)
	}
	return err == nil && presence.GetWorker().GetDraining() == ""
}
