package workers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"time"

	"google.golang.org/grpc/codes"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/workers/internal/chat"
	"github.com/baton/baton/workers/internal/external"
	"github.com/baton/baton/workers/internal/external/engineclient"
)

const (
	startPoll = 250 * time.Millisecond
	// serverHangLimit is the default limit for two health checks. A server gives each one up by itself after 20 s.
	serverHangLimit = time.Minute
)

// The external engines.
const (
	VLLM   = engineclient.VLLM
	SGLang = engineclient.SGLang
)

// External describes the vLLM or SGLang server that a worker serves.
type External struct {
	// Engine is VLLM or SGLang.
	Engine string
	// URL is the server's root, without /v1, and Key its API key.
	URL *url.URL
	Key string
	// Host is the name or address under which other servers reach this one.
	Host string
	// StartLimit is how long the server may take to come up.
	StartLimit time.Duration
	// Slots, KVTokens and BatchTokens override the sizes that the server reports, unless they are 0.
	Slots, KVTokens, BatchTokens int
}

// connect waits for the server to come up. It gives up at once on any error that waiting would not cure.
func (s External) connect(ctx context.Context, c Config) (*engineclient.Server, error) {
	config := engineclient.Config{Engine: s.Engine, URL: s.URL, Key: s.Key, Host: s.Host, Model: c.Model, Prefill: c.Role == roles.Prefill}
	silent := &engineclient.Error{Code: codes.Unavailable, Message: "it does not answer"}
	deadline := time.Now().Add(s.StartLimit)
	for attempt := 1; ; attempt++ {
		trying, cancel := context.WithTimeoutCause(ctx, serverHangLimit, silent)
		server, err := engineclient.Open(trying, config)
		cancel()
		switch {
		case !isStarting(err):
			return server, err
		case time.Now().After(deadline):
			return nil, fmt.Errorf("the server is not up after %s: %w; check --engine-url, or raise --engine-wait", s.StartLimit, err)
		case attempt == 1:
			c.Log.Info("waiting for the server", "url", s.URL.Redacted(), "reason", err)
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-time.After(startPoll):
		}
	}
}

// isStarting reports whether an error is one that a server gives while it starts: it says that it is unavailable, or does not answer.
func isStarting(err error) bool {
	failure, ok := errors.AsType[*engineclient.Error](err)
	return ok && (failure.Code == codes.Unavailable || failure.Code == codes.Internal && failure.Status == 0)
}

// externalBackend is the backend of a vLLM or SGLang server.
type externalBackend struct {
	*external.Worker
	server    *engineclient.Server
	hangLimit time.Duration
	served    backendServices
}

// openExternal connects to the server and measures its speed, and makes it the backend of a process.
func openExternal(ctx context.Context, p *process, s External) (_ *externalBackend, err error) {
	c := p.config
	server, err := s.connect(ctx, c)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			server.Close()
		}
	}()
	worker := external.New(p.working, external.Config{
		Signals: p.signals, Server: server, Slots: s.Slots, KVTokens: s.KVTokens, BatchTokens: s.BatchTokens, Peers: p.peers, Log: c.Log,
	})
	tokenizer, err := chat.NewExternal(ctx, server)
	if err != nil {
		return nil, err
	}
	if err := worker.Calibrate(ctx, c.CalibrationTime); err != nil {
		return nil, err
	}
	gpus, err := openGPUs(c, nil)
	if err != nil {
		return nil, err
	}
	// Only the server can read its cache, so peers have nothing to fetch.
	served := backendServices{tokenizer: tokenizer, kv: batonv1.UnimplementedKVServiceServer{}, store: worker.Sent, gpus: gpus, external: true}
	b := &externalBackend{Worker: worker, server: server, hangLimit: cmp.Or(c.HangLimit, serverHangLimit), served: served}
	p.backend = b
	return b, nil
}

func (b *externalBackend) close()                                    { b.server.Close() }
func (b *externalBackend) watch(ctx context.Context) error           { return b.Health.Watch(ctx, b.hangLimit) }
func (b *externalBackend) describe(self *batonv1.Worker)             { b.Describe(self) }
func (b *externalBackend) report(self *batonv1.Worker) *batonv1.Work { return b.Report(self) }
func (b *externalBackend) services() backendServices                 { return b.served }
