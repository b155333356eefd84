package relay

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/baton/baton/gateway/internal/admission"
	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/keys"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/retry"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
)

// fakeCluster is a relay whose workers a test plays by hand, inside a synctest bubble. It implements Workers and Jobs, and keeps a trace
// of what the relay sends them.
type fakeCluster struct {
	Workers
	t        *testing.T
	relay    *Relay
	registry *fleet.Registry

	mu    sync.Mutex
	trace []string
	calls []*fakeCall
	// refusals has the error with which a prefill worker answers jobs, and down the workers that answer no ping.
	refusals map[string]error
	down     []string
}

// newFakeCluster takes the workers' ids. An id that starts with "p" is a prefill worker. The router takes the workers of a role in turn.
func newFakeCluster(t *testing.T, config Config, ids ...string) *fakeCluster {
	c := &fakeCluster{t: t, registry: fleet.NewRegistry(slog.New(slog.DiscardHandler), nil, func([]*batonv1.Worker) {})}
	config.Catalog = NewCatalog(c.registry, nil, nil)
	config.Registry = c.registry
	config.Admission = admission.NewController(admission.DefaultMemory)
	config.Reservations = fleet.NewReservations(c.registry)
	config.Workers = c
	config.Jobs = c
	config.Router = route.RoundRobin
	config.Split = route.Auto
	config.Retry = retry.Limits{Migrations: 3}
	c.relay = New(t.Context(), config)
	c.join(ids...)
	return c
}

func (c *fakeCluster) join(ids ...string) {
	for _, id := range ids {
		role := roles.Decode
		if strings.HasPrefix(id, "p") {
			role = roles.Prefill
		}
		c.registry.Update(&batonv1.Presence{Worker: &batonv1.Worker{
			Id: id, Incarnation: id, Address: id, Role: role, Model: "m", Resumes: true,
			Fingerprint: new(batonv1.Fingerprint),
			Costs:       testkit.DeviceCosts["gpu"],
			Capacity:    &batonv1.Capacity{ContextTokens: 4096, KvTokens: 1 << 20, Slots: 128, BatchTokens: 512},
		}})
	}
}

func (c *fakeCluster) note(format string, values ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.trace = append(c.trace, fmt.Sprintf(format, values...))
}

// want checks what the relay has sent since the last check, once the relay has nothing left to do.
func (c *fakeCluster) want(trace string) {
	c.t.Helper()
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	if got := strings.Join(c.trace, ", "); got != trace {
		c.t.Fatalf("the relay sent\n%s\nwant\n%s", got, trace)
	}
	c.trace = nil
}

// wantNoReservations checks that no worker counts as having work from the relay.
func (c *fakeCluster) wantNoReservations() {
	c.t.Helper()
	_, _ = c.relay.config.Reservations.Reserve("m", 0, func(view route.View) (route.Plan, error) {
		for _, w := range slices.Concat(view.Prefillers, view.Decoders) {
			if w.Requests > 0 || len(w.Unreported) > 0 {
				c.t.Errorf("%s still has %d requests, %d of them unreported", w.GetId(), w.Requests, len(w.Unreported))
			}
		}
		return route.Plan{}, nil
	})
}

func (c *fakeCluster) Dispatch(_ context.Context, job *batonv1.PrefillJob) (*batonv1.Lease, error) {
	worker := job.GetId().GetIncarnation()
	c.note("job %d of %d tokens to %s", job.GetId().GetAttempt(), len(job.GetTokens()), worker)
	if err := c.refusals[worker]; err != nil {
		return nil, err
	}
	return &batonv1.Lease{Job: job.GetId(), Address: worker}, nil
}

func (c *fakeCluster) Cancel(id *batonv1.JobID) { c.note("cancel %d", id.GetAttempt()) }

func (c *fakeCluster) Ping(_ context.Context, w *batonv1.Worker) (*batonv1.Presence, error) {
	if slices.Contains(c.down, w.GetId()) {
		return nil, errors.New("no answer")
	}
	return &batonv1.Presence{Worker: w}, nil
}

func (c *fakeCluster) Decode(ctx context.Context, w *batonv1.Worker) (DecodeCall, error) {
	call := &fakeCall{cluster: c, ctx: ctx, worker: w.GetId(), messages: make(chan *batonv1.DecodeResponse), failure: make(chan error)}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.calls = append(c.calls, call)
	return call, nil
}

// allCalls returns the Decode streams so far, once the relay has nothing left to do.
func (c *fakeCluster) allCalls() []*fakeCall {
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.calls)
}

func (c *fakeCluster) latestCall() *fakeCall {
	calls := c.allCalls()
	return calls[len(calls)-1]
}

// say has the decode worker of the latest stream send a message.
func (c *fakeCluster) say(message *batonv1.DecodeResponse) { c.latestCall().messages <- message }

// cut ends the latest stream with an error.
func (c *fakeCluster) cut(err error) { c.latestCall().failure <- err }

// fakeCall implements DecodeCall.
type fakeCall struct {
	cluster  *fakeCluster
	ctx      context.Context
	worker   string
	start    *batonv1.DecodeStart
	messages chan *batonv1.DecodeResponse
	failure  chan error
}

func (f *fakeCall) Send(request *batonv1.DecodeRequest) error {
	switch kind := request.GetKind().(type) {
	case *batonv1.DecodeRequest_Start:
		f.start = kind.Start
		how := "local"
		if f.start.GetAwaitKv() {
			how = "split"
		}
		for _, begun := range f.start.GetResume() {
			how += fmt.Sprint(" after ", begun.GetTokens())
		}
		for _, source := range f.start.GetCache().GetSources() {
			how += " with KV from " + source.GetAddress()
		}
		f.cluster.note("start %s on %s", how, f.worker)
	case *batonv1.DecodeRequest_Source:
		if lease := kind.Source.GetLease(); lease != nil {
			f.cluster.note("lease of %s", lease.GetAddress())
		} else {
			f.cluster.note("no lease")
		}
	case *batonv1.DecodeRequest_Stop:
		f.cluster.note("stop %d", kind.Stop)
	}
	return nil
}

func (f *fakeCall) Recv() (*batonv1.DecodeResponse, error) {
	select {
	case message := <-f.messages:
		return message, nil
	case err := <-f.failure:
		return nil, err
	case <-f.ctx.Done():
		return nil, f.ctx.Err()
	}
}

func (f *fakeCall) Close() { f.cluster.note("close %s", f.worker) }

func reserved() *batonv1.DecodeResponse {
	return &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Reserved{Reserved: new(batonv1.Reserved)}}
}

func released(failure string) *batonv1.DecodeResponse {
	return &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Released{Released: &batonv1.Released{Failure: failure}}}
}

func leaving() *batonv1.DecodeResponse {
	return &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Leaving{Leaving: new(batonv1.Leaving)}}
}

func token(id int32) *batonv1.DecodeResponse {
	return &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Token{Token: &batonv1.Token{Id: id, Piece: []byte("a")}}}
}

func lastToken(id int32) *batonv1.DecodeResponse {
	message := token(id)
	message.GetToken().FinishReason = batonv1.FinishReason_FINISH_REASON_LENGTH
	return message
}

// client is a request under way.
type client struct {
	leave      context.CancelFunc
	ended      chan struct{}
	completion *batonv1.Completion
	err        error
}

// ask starts a request with that many prompts of ten tokens.
func (c *fakeCluster) ask(prompts int) *client {
	caller := api.Caller{Arrived: time.Now(), Account: keys.NewRing(nil, keys.Limits{}).Find("")}
	caller.Permit = testkit.Must(c.relay.config.Admission.Admit(caller.Account))
	ctx, leave := context.WithCancel(caller.Attach(c.t.Context()))
	request := api.Request{Prompts: slices.Repeat([]*batonv1.Prompt{{TokenIds: testkit.Prompt(0, 10)}}, prompts)}
	started := &client{leave: leave, ended: make(chan struct{})}
	go func() {
		defer close(started.ended)
		started.completion, started.err = api.Complete(ctx, c.relay, request)
	}()
	return started
}

func (c *client) result() (*batonv1.Completion, error) {
	<-c.ended
	return c.completion, c.err
}

// wantAnswer checks a request's tokens and its record's fallbacks, and that the request has left nothing behind.
func (c *fakeCluster) wantAnswer(of *client, tokens []int32, fallbacks ...string) {
	c.t.Helper()
	completion, err := of.result()
	testkit.Check(c.t, err)
	if !slices.Equal(completion.GetChoices()[0].GetTokenIds(), tokens) || !slices.Equal(completion.GetRecord().GetFallbacks(), fallbacks) {
		c.t.Errorf("got %v, want the tokens %d with the fallbacks %q", completion, tokens, fallbacks)
	}
	c.wantNoReservations()
}

// inBubble runs each scenario as a subtest with a fake clock.
func inBubble(t *testing.T, scenarios map[string]func(*testing.T)) {
	for name, scenario := range scenarios {
		t.Run(name, func(t *testing.T) { synctest.Test(t, scenario) })
	}
}
