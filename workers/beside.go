package workers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/workers/attached"
	"github.com/baton/baton/workers/engine/remote"
	"github.com/baton/baton/workers/internal/chat"
)

const (
	startPoll = 250 * time.Millisecond
	// serverHangLimit is the default for two checks, each of which a server gives up itself after 20 s.
	serverHangLimit = time.Minute
)

// Server is a vLLM or SGLang server for a worker to stand beside.
type Server struct {
	remote.Config
	// StartLimit is how long it may take to come up.
	StartLimit time.Duration
	// Sizes, where not 0, take the place of those that it tells.
	Slots, KVTokens, BatchTokens int
}

// ServeBeside is Serve for a server. With no Model in c, clients ask for the server's own name.
func ServeBeside(ctx context.Context, s Server, c Config) error {
	s.Prefill, s.Model = c.Role == roles.Prefill, c.Model
	var server *remote.Server
	defer func() {
		if server != nil {
			server.Close()
		}
	}()
	return live(ctx, c, func(p *parts, self *batonv1.Worker) (err error) {
		server, err = s.await(ctx, c)
		if err != nil {
			return err
		}
		d := beside{Worker: attached.New(attached.Config{
			Server: server, Slots: s.Slots, KVTokens: s.KVTokens, BatchTokens: s.BatchTokens, Incarnation: self.GetIncarnation(), Address: self.GetAddress(),
			Peers: p.Peers, LeaseTime: cmp.Or(c.LeaseTime, defaultLeaseTime), Draining: p.Draining, Changed: p.Changed, Log: c.Log,
		})}
		d.prompts, err = chat.NewRemote(ctx, server)
		if err != nil {
			return err
		}
		if err := d.Seed(ctx, c.SeedTime); err != nil {
			return err
		}
		p.driver, p.Store = d, d.Sent
		p.GPUs, err = openGPUs(c, nil)
		return err
	})
}

// await waits only while the server is not up. Any other error would last.
func (s Server) await(ctx context.Context, c Config) (*remote.Server, error) {
	for end, told := time.Now().Add(s.StartLimit), false; ; told = true {
		trying, cancel := context.WithTimeoutCause(ctx, serverHangLimit, &remote.Error{Code: codes.Unavailable, Message: "it does not answer"})
		server, err := remote.Open(trying, s.Config)
		cancel()
		failure, known := errors.AsType[*remote.Error](err)
		switch {
		case !known || failure.Code != codes.Unavailable && (failure.Code != codes.Internal || failure.Status != 0):
			return server, err
		case time.Now().After(end):
			return nil, fmt.Errorf("the server is not up after %s: %w; check --engine-url, or raise --engine-wait", s.StartLimit, err)
		case !told:
			c.Log.Info("waiting for the server", "url", s.URL.Redacted(), "reason", err)
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-time.After(startPoll):
		}
	}
}

// beside drives a server.
type beside struct {
	*attached.Worker
	prompts *chat.Remote
	// stopped is closed when the worker is to end.
	stopped <-chan struct{}
}

func (d beside) describe(self *batonv1.Worker, _ Config) { d.Describe(self) }
func (d beside) account(self *batonv1.Worker)            { d.Account(self) }

// Run has nothing to do, since the server has the loop.
func (d beside) Run() { <-d.stopped }

func (d beside) awaitFault(ctx context.Context, c Config, _ *batonv1.Worker) error {
	return d.Watch(ctx, cmp.Or(c.HangLimit, serverHangLimit))
}

func (d beside) newRole(ctx context.Context, c Config, b *bus.Bus, self *batonv1.Worker, server *grpc.Server) (role, error) {
	d.stopped = ctx.Done()
	batonv1.RegisterTokenizerServiceServer(server, d.prompts)
	if c.Role == roles.Decode {
		batonv1.RegisterDecodeServiceServer(server, d.Worker)
		return d, nil
	}
	batonv1.RegisterKVServiceServer(server, d.Worker)
	if err := b.ServeJobs(self.GetIncarnation(), d.Worker); err != nil {
		return nil, fmt.Errorf("subscribe to jobs: %w", err)
	}
	return d, nil
}
