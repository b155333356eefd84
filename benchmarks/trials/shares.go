package main

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/benchmarks/internal/wait"
)

// sharedLoad is what each client of both tenants asks for, again and again.
type sharedLoad struct {
	name                    string
	clients, prompt, output int
}

// sharesTrial has two tenants with the weights 3 and 1 saturate a fleet. The lesser one has twice the clients.
func sharesTrial(ctx context.Context, e *env) error {
	r := newReport("shares: the work done for a tenant of weight 3, divided by that for one of weight 1 with twice the clients")
	for _, arm := range []struct {
		name  string
		flags []string
		loads []sharedLoad
	}{
		{"simulated " + e.profile, simFlags(e.profile, 1, 1, "--decode-slots", "32", "--prefill-slots", "16"), []sharedLoad{
			{"short requests", 80, 100, 100}, {"endless streams", 80, 100, 100_000}, {"long prompts", 32, 4000, 1},
		}},
		{e.model, e.realFlags(), []sharedLoad{{"endless streams", 32, 20, 100_000}}},
	} {
		ctx, f, err := startTenants(ctx, e, arm.flags)
		if err != nil {
			return err
		}
		for _, load := range arm.loads {
			ratio, err := measureShares(ctx, f, load, e.arm)
			if err != nil {
				f.stop()
				return err
			}
			r.row(arm.name+", "+load.name, "%.2f, which is off by %s", ratio, describeDeviation(ratio/3))
			e.figures.add(arm.name+", "+load.name, ratio, 2)
		}
		f.stop()
	}
	return r.print()
}

func describeDeviation(ofExpected float64) string {
	off := 100 * max(ofExpected-1, 1-ofExpected)
	return fmt.Sprintf("%.1f%%  %s", off, atMost(10).judge(off))
}

// measureShares returns the ratio of the two tenants' tokens over a time, which starts once both queues have filled.
func measureShares(ctx context.Context, f *fleet, load sharedLoad, length time.Duration) (float64, error) {
	const warmUp = 4 * time.Second
	loadCtx, stop := context.WithCancel(metadata.NewOutgoingContext(ctx, nil))
	defer stop()
	var clients errgroup.Group
	var tokens [2]atomic.Int64
	for tenant, key := range []string{"triple", "flood"} {
		for client := range load.clients * (tenant + 1) {
			random := seeded(tenant, client)
			clients.Go(func() error {
				for {
					counted := 0
					_, err := f.generate(withKey(loadCtx, key), time.Now(), byteTokens(random, load.prompt), load.output, func(count int) error {
						tokens[tenant].Add(int64(count - counted))
						counted = count
						return nil
					})
					if status.Code(err) == codes.Canceled {
						return nil
					}
					if err != nil {
						return err
					}
				}
			})
		}
	}
	err := wait.Sleep(ctx, warmUp)
	tokens[0].Store(0)
	tokens[1].Store(0)
	err = cmp.Or(err, wait.Sleep(ctx, length))
	ratio := float64(tokens[0].Load()) / float64(tokens[1].Load())
	stop()
	return ratio, cmp.Or(err, clients.Wait(), f.awaitIdle(ctx))
}
