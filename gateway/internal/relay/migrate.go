package relay

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/route"
)

// migrationPingLimit is short, because the stream's tokens wait while the gateway pings its next worker.
const migrationPingLimit = 500 * time.Millisecond

// errDraining ends an attempt that the gateway gives up for a migration.
var errDraining = &api.Error{Code: codes.Unavailable, Message: "it is draining"}

// prepareMigration looks for a decode worker to take a prompt over from a draining one, before or after the prompt's first token.
// If it reports true, the router's next placement is on that worker, and the caller must end the current attempt. Otherwise the prompt
// stays where it is.
func prepareMigration(ctx context.Context, config *Config, router *router, from *batonv1.Worker) bool {
	gen := router.gen
	if !config.Retry.MayResume(gen.timeline.Tokens()) {
		return false
	}
	in := *gen.input()
	// A worker that has not generated a token may still be waiting for the prompt's KV itself.
	if gen.lastDecoder == from {
		in.kvSource = from
	}
	excluded := append(config.Registry.Suspects(), from.GetIncarnation())
	needs := router.describe(&in)
	allowed := func(c *route.Candidate) bool {
		return !slices.Contains(excluded, c.GetIncarnation()) && in.resumeRules.ShouldMigrateTo(c.Worker, c.HasFreeSlot(needs))
	}
	// The TTFT objective is not checked again. The request has been accepted, and staying would only get it cut off when the drain ends.
	placed, err := router.choose(&in, constraints{allowed: allowed})
	if err != nil {
		return false
	}
	if !takesWork(ctx, config, placed.decoder()) {
		placed.Release()
		return false
	}
	router.migration = placed
	return true
}

// takesWork asks the worker itself, because its latest presence may be a second old, and workers are often stopped together.
func takesWork(ctx context.Context, config *Config, w *batonv1.Worker) bool {
	presence, err := ping(ctx, config.Workers, w, migrationPingLimit)
	if err != nil && ctx.Err() == nil {
		config.Registry.Suspect(w.GetIncarnation(), err)
	}
	return err == nil && presence.GetWorker().GetDraining() == ""
}
