// Package cluster runs a gateway in this process and its workers as child processes, for `up` and `demo`.
// It divides the machine among the workers, and restarts a worker that crashes or freezes.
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

// FreePort is a loopback address for which the system picks an unused port.
const FreePort = "127.0.0.1:0"

// readyLimit is how long the workers may take to become ready. It allows for a very large model on a slow disk.
const readyLimit = time.Hour

// Worker is a `baton worker` process to start.
type Worker struct {
	ID, Role, Model string
	// Partner is the id of a prefill worker in the same process, if there is one.
	Partner string
	// Elastic is set if the worker can decode whatever its role.
	Elastic bool
	// Args returns the process's arguments, which tell it how often it has been restarted, and how its last process ended.
	Args func(restarts int, lastError string) []string
	// Env is added to ChildEnvironment.
	Env []string
}

func (w Worker) decodes() bool { return w.Role == roles.Decode || w.Elastic }

// ChildEnvironment returns this process's environment without Baton's settings, which are meant for the parent and may be secret.
func ChildEnvironment() []string {
	return slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "BATON_") || strings.HasPrefix(variable, "HF_TOKEN=")
	})
}

// Prepare fetches what the workers need, and returns the workers. Their number, with their partners, must be the gateway's Config.Workers.
type Prepare func(context.Context) ([]Worker, error)

// Use is called once every worker is ready. Its context ends with Run's, or when Run has given up on every decode worker.
type Use func(ctx context.Context, ready []*batonv1.Worker) error

// Attend runs beside the gateway from its start, until its context is done.
type Attend func(context.Context, *gateway.Gateway)

// Run starts the gateway before it calls prepare, so that requests which come during a download can wait for their model.
// It stops the gateway and the workers when use returns. The workers' output goes to log. attend may be nil.
func Run(ctx context.Context, config gateway.Config, log io.Writer, attend Attend, prepare Prepare, use Use) error {
	self, err := os.Executable()
	if err != nil {
		return fmt.Errorf("find this program to start its workers: %w", err)
	}
	readiness := newReadiness()
	config.Changed = readiness.update
	config.Restarts = true
	g := gateway.New(config)

	gatewayCtx, fail := context.WithCancelCause(ctx)
	// The workers stop only after the gateway has, so that clients are told of a shutdown and not of a lost worker.
	workersCtx, stopWorkers := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	defer running.Wait()
	defer fail(nil)
	running.Go(func() {
		defer stopWorkers()
		fail(g.Serve(gatewayCtx))
	})
	if attend != nil {
		running.Go(func() { attend(gatewayCtx, g) })
	}

	workers, err := prepare(gatewayCtx)
	if err != nil {
		return cmp.Or(context.Cause(gatewayCtx), err)
	}
	r := restarter{
		gateway: g, readiness: readiness, log: config.Log, gatewayCtx: gatewayCtx, workersCtx: workersCtx,
		lends: config.Roles.Lends(config.Router, config.Split), resumes: config.Migrations > 0,
	}
	var serving atomic.Bool
	var decodeWorkersLeft atomic.Int32
	for _, w := range workers {
		if w.decodes() {
			decodeWorkersLeft.Add(1)
		}
		child := supervisor.Child{Name: w.ID, Path: self, Env: append(ChildEnvironment(), w.Env...), Output: log, WatchesParent: true}
		running.Go(func() {
			err := r.keepRunning(w, child)
			if err == nil {
				return
			}
			wasLastDecodeWorker := w.decodes() && decodeWorkersLeft.Add(-1) == 0
			if !serving.Load() || wasLastDecodeWorker {
				fail(err)
				return
			}
			config.Log.Error("serving on without a worker", "error", err)
		})
	}

	select {
	case <-g.Ready():
		serving.Store(true)
		err = use(gatewayCtx, g.Workers())
	case <-gatewayCtx.Done():
	case <-time.After(readyLimit):
		err = fmt.Errorf("the workers were not warm after %s; see why with --log-level info", readyLimit)
	}
	if cause := context.Cause(gatewayCtx); cause != nil && ctx.Err() == nil && !errors.Is(cause, context.Canceled) {
		return cause
	}
	return err
}

// Describe returns a line for each worker, prefill first, with its placement and capacity, and its model if there are several.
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
	if slices.ContainsFunc(workers, func(w *batonv1.Worker) bool { return w.GetPartner() != "" }) {
		lines = append(lines, "Prefill and decode share their device and one copy of the weights; prefill pauses between layers for decode.")
	}
	if slices.ContainsFunc(workers, (*batonv1.Worker).GetRandomWeights) {
		lines = append(lines, "The model has random weights: its times are real, and its text means nothing.")
	}
	return strings.Join(lines, "\n")
}
