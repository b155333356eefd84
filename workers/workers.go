// Package workers serves an engine to the cluster, as a prefill or a decode worker.
//
// This package is the worker's process: it joins NATS, serves gRPC, reports its presence, and drains.
// The work itself is done below it:
//
//	internal/session    the Decode stream and the lease table, for every engine
//	internal/batch      the loop that drives the scheduler on an in-process engine (llama.cpp or sim)
//	internal/kvload     getting KV into that engine from caches and hand-offs
//	internal/external   the same requests on a vLLM or SGLang server
package workers

import (
	"context"
	"log/slog"
	"net"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/host/gpu"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/batch"
	"github.com/baton/baton/workers/internal/chat"
	"github.com/baton/baton/workers/internal/meter"
	"github.com/baton/baton/workers/internal/session"
)

const (
	defaultLeaseTime = 30 * time.Second
	// DefaultCalibrationTime is about how long a worker measures its engine before it serves.
	DefaultCalibrationTime = 2500 * time.Millisecond
)

// Config says how to serve an engine.
type Config struct {
	// Role is roles.Prefill or roles.Decode.
	Role string
	// Elastic lets a worker on an in-process engine run the other role's phase too, for gateways that ask it to.
	Elastic bool
	// ID is by default the role and a random suffix.
	ID string
	// Model is the name that clients ask for.
	Model string
	// Listener takes gRPC calls. Advertise is the address by which others reach it, by default its own.
	Listener  net.Listener
	Advertise string
	NATS      string
	Members   *auth.Cluster
	// Cores names the CPU cores that the worker is pinned to. It is only shown.
	Cores string
	Cache Cache
	// Quantized asks other workers for q8_0 on the wire, even if both compute in f16.
	Quantized bool
	// Link limits the rate of the KV that the worker sends, and separately of the KV that it receives.
	Link kvtransfer.Rate
	// Chunk is the most prompt tokens that a decode worker computes between two steps.
	// With 0 that follows from the ITL objective, and with sched.Unchunked whole prompts go first.
	Chunk int
	// Speculate turns on speculative decoding. OpenDraft, if set, opens a draft model for it.
	Speculate bool
	OpenDraft func(target engine.Info) (engine.Engine, error)
	// CalibrationTime is about how long the worker measures its engine before it serves.
	CalibrationTime time.Duration
	// ChatTemplate, if set, is Jinja that takes the place of the model's own template.
	ChatTemplate string
	// LeaseTime is how long a prefill job waits for its decode worker to pull.
	LeaseTime time.Duration
	Log       *slog.Logger
	// Metrics, if set, takes Prometheus scrapes.
	Metrics net.Listener
	// Tracer may be nil.
	Tracer trace.Tracer
	// GPUs, if set, names the GPUs to watch through NVML in place of the engine's, by UUID or PCI bus id.
	GPUs []string
	// DrainLimit is how long work may go on once the worker has been told to stop.
	DrainLimit time.Duration
	// HangLimit is how long an engine call may take before the worker gives up. With 0 that follows from the measured costs.
	HangLimit time.Duration
	// Hung, if set, is called when the worker gives up, because Serve cannot return before the engine call does.
	Hung func(error)
	// Restarts and LastError come from the worker's supervisor, and are only shown.
	Restarts  int
	LastError string
}

func (c Config) decodes() bool   { return c.Role == roles.Decode || c.Elastic }
func (c Config) takesJobs() bool { return c.Role == roles.Prefill || c.Elastic }

// CheckTemplate says why a chat template does not compile.
func CheckTemplate(source string) error { return chat.CheckTemplate(source) }

// Serve opens an in-process engine, and works until ctx is done and the worker has drained. While the engine opens,
// gateways are told that the worker is loading. Serve closes the listeners. It calls open and the engine on the caller's goroutine.
func Serve(ctx context.Context, open func() (engine.Engine, error), c Config) error {
	return run(ctx, []Config{c}, func(all []*process) (func(), error) {
		e, err := open()
		if err != nil {
			return nil, err
		}
		b, err := openInProcess(ctx, all[0], e, nil)
		if err != nil {
			return nil, err
		}
		return b.Run, nil
	})
}

// ServePair is Serve for a prefill and a decode worker whose engines share a device. They are two workers to the gateways, but
// take turns on one loop, and hand KV over without a socket. When one of them stops, the other drains. Neither is elastic.
func ServePair(ctx context.Context, open func() (prefill engine.Pauser, decode engine.Engine, err error), prefill, decode Config) error {
	prefill.Elastic = false
	decode.Elastic = false
	return run(ctx, []Config{prefill, decode}, func(all []*process) (func(), error) {
		prefillEngine, decodeEngine, err := open()
		if err != nil {
			return nil, err
		}
		decoder, err := openInProcess(ctx, all[1], decodeEngine, nil)
		if err != nil {
			return nil, err
		}
		var twin *meter.Engine
		if equallyFast(prefillEngine.Info(), decodeEngine.Info()) {
			twin = decoder.engine
		}
		prefiller, err := openInProcess(ctx, all[0], prefillEngine, twin)
		if err != nil {
			return nil, err
		}
		all[0].self.Partner = all[1].self.GetIncarnation()
		all[1].self.Partner = all[0].self.GetIncarnation()
		return func() {
			prefiller.loader.Puller.Partner = all[1].asPartner()
			decoder.loader.Puller.Partner = all[0].asPartner()
			batch.RunPair(prefiller.Worker, decoder.Worker)
		}, nil
	})
}

// equallyFast compares the threads and the KV type of two engines on one device.
func equallyFast(a, b engine.Info) bool {
	return a.Placement == b.Placement && a.BlockBytes == b.BlockBytes
}

// ServeExternal is Serve for a vLLM or SGLang server. If c has no Model, clients ask for the server's own model name.
func ServeExternal(ctx context.Context, s External, c Config) error {
	c.Elastic = false
	return run(ctx, []Config{c}, func(all []*process) (func(), error) {
		b, err := openExternal(ctx, all[0], s)
		if err != nil {
			return nil, err
		}
		return b.Run, nil
	})
}

// backend is where an in-process engine and an external one differ.
type backend interface {
	session.DecodeBackend
	session.PrefillBackend
	// watch returns an error once the engine cannot go on, or nil when ctx is done.
	watch(ctx context.Context) error
	// describe fills in the parts of the worker's presence that never change.
	describe(self *batonv1.Worker)
	// report fills in the parts that do change, and returns the rest of the load.
	report(self *batonv1.Worker) *batonv1.Work
	services() backendServices
	// close releases the backend, once its loop has returned.
	close()
}

// backendServices are the parts of a backend that the process serves or reports.
type backendServices struct {
	tokenizer batonv1.TokenizerServiceServer
	// kv serves Fetch.
	kv batonv1.KVServiceServer
	// store is reported to the gateways, which route by it.
	store *store.Store
	// gpus is nil if there are none to watch. gpuCount counts those that the engine is known to use.
	gpus     *gpu.Monitor
	gpuCount int
	external bool
}
