package gateway

import (
	"cmp"
	"log/slog"
	"net"
	"net/url"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/trace"

	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/gateway/internal/observe"
	"github.com/baton/baton/gateway/internal/relay"
	"github.com/baton/baton/gateway/internal/upstream"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
)

type (
	// Key is a secret that clients send as a bearer token, with its limits.
	Key = keys.Key
	// Limits hold for one key on one gateway. Zero is no limit.
	Limits = keys.Limits
	// Sharing says which requests may use each other's cached prefixes: "tenant" (the default), "shared" or "off".
	Sharing = relay.Sharing
)

// EveryModel stands for any model in Fallback.For.
const EveryModel = relay.EveryModel

// Fallback says who answers for a model that has no decode worker, or whose queues are full.
type Fallback struct {
	For string
	// Model is another of the gateway's models. With a URL, it is the name to ask for there, and by default the request's model.
	Model string
	// URL, if set, is an endpoint of OpenAI's API, and Key is that endpoint's API key.
	URL *url.URL
	Key string
}

// Config says how to serve.
type Config struct {
	HTTP, GRPC net.Listener
	// Broker is set if NATS runs in this process. Otherwise NATS has its URLs.
	Broker  *bus.Broker
	NATS    string
	Members *auth.Cluster
	Router  route.Router
	Split   route.Split
	// Roles is by default fixed.
	Roles      route.Roles
	Sharing    Sharing
	Objectives policy.Objectives
	// DefaultClass is the class of a request when neither the request nor its key names one. By default it is interactive.
	DefaultClass policy.Class
	// ModelSampling takes the sampling parameters that a request leaves out from its model's recommendations.
	ModelSampling bool
	// PrefillNextTurn prefills a chat's next turn ahead, if its template renders the reply otherwise than it was generated.
	PrefillNextTurn bool

	// Without Keys everyone is let in, and OpenLimits hold for all clients together.
	Keys       []Key
	OpenLimits Limits
	// RequestMemory is how many bytes large bodies and unstreamed replies may take together. By default that is 256 MiB.
	RequestMemory int64
	// Origins are the web origins whose pages may call the gateway.
	Origins []string

	// Aliases gives the model that each alias stands for.
	Aliases map[string]string
	// Fallbacks are tried in order.
	Fallbacks []Fallback
	// Expected models count as loading until their first decode worker comes.
	Expected []string
	// Restarts says that an Expected model's decode workers are restarted when they end. The model then counts as loading whenever
	// it has no usable one, until Gateway.Expect says otherwise.
	Restarts bool
	// Workers is how many workers must be warm for the gateway to be ready. At least one of them must be able to decode.
	Workers int

	// StallLimit is the longest wait for a request's next token, and ColdStartLimit for its model to load.
	// A StallLimit of 0 grows with the predicted wait.
	StallLimit, ColdStartLimit time.Duration
	// KeepAlive is the longest silence of a stream before a keep-alive is sent; 0 sends none.
	KeepAlive time.Duration
	// Migrations is how many decode workers may fail under one prompt. At 0, no stream is resumed.
	Migrations int
	// DrainLimit is how long requests may go on once the gateway is told to stop.
	DrainLimit time.Duration
	// Changed, if set, is given the warm workers whenever one joins or leaves. It must not use the gateway.
	Changed  func([]*batonv1.Worker)
	Timeouts Timeouts
	Log      *slog.Logger
	// RequestLog, if set, gets a line for each request, and Tracer its spans.
	RequestLog *slog.Logger
	Tracer     trace.Tracer
	// Unobserved turns off the telemetry of each request: its metrics, its log line, its spans and its entry in the console.
	Unobserved bool
}

// Timeouts say how long a client may take. A zero value means the default.
type Timeouts struct {
	// Header and Body are for sending the request. Write is for each single write, so a stream lasts as long as its client reads.
	Header, Body, Write time.Duration
}

func (t Timeouts) orDefault() Timeouts {
	return Timeouts{Header: cmp.Or(t.Header, 10*time.Second), Body: cmp.Or(t.Body, time.Minute), Write: cmp.Or(t.Write, time.Minute)}
}

// idleLimit is how long a client's connection may be unused before HTTP closes it or gRPC pings it.
const idleLimit = 2 * time.Minute

// fallbacks returns the relay's fallbacks, and a function that closes their endpoints' connections.
func (c Config) fallbacks() (fallbacks []relay.Fallback, release func()) {
	var endpoints []*upstream.Endpoint
	for _, f := range c.Fallbacks {
		converted := relay.Fallback{For: f.For, Model: f.Model}
		if f.URL != nil {
			endpoint := upstream.New(f.URL, f.Key)
			endpoints = append(endpoints, endpoint)
			converted.Endpoint = endpoint
		}
		fallbacks = append(fallbacks, converted)
	}
	return fallbacks, func() {
		for _, endpoint := range endpoints {
			endpoint.Close()
		}
	}
}

// observer returns nil if requests are not to be observed.
func (c Config) observer(registry prometheus.Registerer) *observe.Observer {
	if c.Unobserved {
		return nil
	}
	return observe.New(observe.Config{Tracer: c.Tracer, Log: c.RequestLog, Registry: registry, Objectives: c.Objectives})
}

func (c Config) connect() (*bus.Bus, error) {
	const name = "gateway"
	if c.Broker != nil {
		return c.Broker.Connect(name, c.Members, c.Log)
	}
	return bus.Connect(c.NATS, name, c.Members, c.Log)
}
