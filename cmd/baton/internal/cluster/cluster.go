// Package cluster runs a gateway and its worker processes on one machine.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/host/supervisor"
)

// FreePort is an address on this machine that is never in use.
const FreePort = "127.0.0.1:0"

// warmLimit allows for a very large model on a slow disk.
const warmLimit = time.Hour

// Worker is a `baton worker` process to start.
type Worker struct {
	ID, Role, Model string
	// Env is added to ChildEnvironment.
	Args, Env []string
}

// ChildEnvironment leaves out Baton's settings, which are meant for the parent and may be secret.
func ChildEnvironment() []string {
	return slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "BATON_") || strings.HasPrefix(variable, "HF_TOKEN=")
	})
}

// Plan gets what the workers need, and returns as many as the gateway's Config counts on.
type Plan func(context.Context) ([]Worker, error)

// Run starts the gateway at once, so that early requests can wait for their model.
// It calls use once every worker is warm, and stops everything when use returns.
// use's context ends with ctx, or when every decode worker has been given up.
func Run(ctx context.Context, config gateway.Config, log io.Writer, plan Plan, use func(context.Context, []*batonv1.Worker) error) error {
	self, err := os.Executable()
	if err != nil {
		return fmt.Errorf("find this program to start its workers: %w", err)
	}
	arrived := &arrivals{restarts: map[string]int32{}}
	config.Changed = arrived.see
	g := gateway.New(config)

	running, fail := context.WithCancelCause(ctx)
	// The workers outlast the gateway, so that clients are told of a shutdown and not of a lost worker.
	needed, release := context.WithCancel(context.WithoutCancel(ctx))
	var parts sync.WaitGroup
	defer parts.Wait()
	defer fail(nil)
	parts.Go(func() {
		defer release()
		fail(g.Serve(running))
	})

	workers, err := plan(running)
	if err != nil {
		return cmp.Or(context.Cause(running), err)
	}
	var warm atomic.Bool
	var decoders atomic.Int32
	for _, w := range workers {
		if w.Role == roles.Decode {
			decoders.Add(1)
		}
		parts.Go(func() {
			err := keeper{g, arrived, config.Log, needed, running}.keep(w, supervisor.Child{
				Name: w.ID, Path: self, Env: append(ChildEnvironment(), w.Env...), Output: log, WatchesParent: true,
				Args: append([]string{"worker", "--supervised", "--role=" + w.Role, "--id=" + w.ID}, w.Args...),
			})
			switch {
			case err == nil:
			case !warm.Load() || w.Role == roles.Decode && decoders.Add(-1) == 0:
				fail(err)
			default:
				config.Log.Error("serving on without a worker", "error", err)
			}
		})
	}

	select {
	case <-g.Ready():
		warm.Store(true)
		err = use(running, g.Workers())
	case <-running.Done():
	case <-time.After(warmLimit):
		err = fmt.Errorf("the workers were not warm after %s; see why with --log-level info", warmLimit)
	}
	if cause := context.Cause(running); cause != nil && ctx.Err() == nil && !errors.Is(cause, context.Canceled) {
		return cause
	}
	return err
}

// Describe gives each worker's placement and capacity, prefill first. Among several models it names the worker's.
func Describe(workers []*batonv1.Worker) string {
	var lines []string
	several := slices.ContainsFunc(workers, func(w *batonv1.Worker) bool { return w.GetModel() != workers[0].GetModel() })
	for _, role := range []string{roles.Prefill, roles.Decode} {
		for _, w := range workers {
			if c := w.GetCapacity(); w.GetRole() == role {
				placement := w.GetPlacement()
				if several {
					placement = w.GetModel() + "; " + placement
				}
				lines = append(lines, fmt.Sprintf("  %-10s %s; context %s, %s KV for %s tokens, %d slots, batch %d",
					w.GetId(), placement, humanize.Comma(int64(c.GetContextTokens())), w.GetFingerprint().GetKvType(),
					humanize.Comma(int64(c.GetKvTokens())), c.GetSlots(), c.GetBatchTokens()))
			}
		}
	}
	if slices.ContainsFunc(workers, (*batonv1.Worker).GetRandomWeights) {
		lines = append(lines, "The model has random weights: its times are real, and its text means nothing.")
	}
	return strings.Join(lines, "\n")
}
