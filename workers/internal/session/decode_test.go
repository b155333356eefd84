package session

import (
	"context"
	"errors"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/internal/runqueue"
)

// scriptedBackend hands each session to the test, or refuses it.
type scriptedBackend struct {
	sessions chan *Session
	refusal  error
}

func (b scriptedBackend) StartDecode(s *Session) error {
	b.sessions <- s
	return b.refusal
}

// call is one Decode stream, seen from both ends.
type call struct {
	t       *testing.T
	service *DecodeService
	backend scriptedBackend
	gateway grpc.BidiStreamingClient[batonv1.DecodeRequest, batonv1.DecodeResponse]
	hangUp  context.CancelFunc
	drain   context.CancelFunc
}

func startCall(t *testing.T, start *batonv1.DecodeStart, refusal error) *call {
	c := &call{t: t, backend: scriptedBackend{make(chan *Session, 1), refusal}}
	c.service = &DecodeService{Backend: c.backend, ContextTokens: 10}
	c.service.Draining, c.drain = context.WithCancel(context.Background())
	t.Cleanup(c.drain)
	conn := testkit.Serve(t, func(server *grpc.Server) { batonv1.RegisterDecodeServiceServer(server, c.service) })
	var ctx context.Context
	ctx, c.hangUp = context.WithCancel(t.Context())
	c.gateway = testkit.Must(batonv1.NewDecodeServiceClient(conn).Decode(ctx))
	c.send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Start{Start: start}})
	return c
}

func (c *call) session() *Session { return testkit.Receive(c.t, "the session", c.backend.sessions) }

func (c *call) send(message *batonv1.DecodeRequest) { testkit.Check(c.t, c.gateway.Send(message)) }

func (c *call) sendLease(lease *batonv1.Lease) {
	c.send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Source{Source: &batonv1.KVSource{Lease: lease}}})
}

// want reads the next messages, each of which must equal one in protobuf's text format.
func (c *call) want(messages ...string) {
	c.t.Helper()
	for _, text := range messages {
		want := new(batonv1.DecodeResponse)
		testkit.Check(c.t, prototext.Unmarshal([]byte(text), want))
		if got, err := c.gateway.Recv(); !proto.Equal(got, want) {
			c.t.Fatalf("got %v and %v, want %s", got, err, text)
		}
	}
}

func (c *call) wantStatus(code codes.Code, text string) {
	c.t.Helper()
	_, err := c.gateway.Recv()
	testkit.WantError(c.t, err, code.String(), text)
}

var shortPrompt = []int32{1, 2, 3}

func TestEachLeaseReachesTheHandOffThatAskedForIt(t *testing.T) {
	c := startCall(t, &batonv1.DecodeStart{Prompt: shortPrompt, AwaitKv: true}, nil)
	s := c.session()
	// The sequence is preempted before the gateway has answered, and then its next pull fails.
	preempted := s.SendReserved()
	s.SendReleased(nil)
	failed := s.SendReserved()
	c.want(`reserved {}`, `released {}`, `reserved {}`)
	c.sendLease(&batonv1.Lease{Address: "first"})
	c.sendLease(&batonv1.Lease{Address: "second"})
	for want, leases := range map[string]<-chan *batonv1.Lease{"first": preempted, "second": failed} {
		if got := testkit.Receive(t, "a lease", leases).GetAddress(); got != want {
			t.Errorf("the %s hand-off got the %s lease", want, got)
		}
	}

	s.SendReleased(errors.New("the link broke"))
	refused := s.SendReserved()
	c.want(`released {failure: "the link broke"}`, `reserved {}`)
	c.sendLease(nil)
	if lease := testkit.Receive(t, "the gateway's answer", refused); lease != nil {
		t.Errorf("a job that nobody took has the lease %v", lease)
	}
}

func TestADrainingWorkerAsksToMigrateInEveryState(t *testing.T) {
	for name, reach := range map[string]func(*call, *Session){
		"waiting for a slot": func(*call, *Session) {},
		"waiting for a lease": func(c *call, s *Session) {
			s.SendReserved()
			c.want(`reserved {}`)
		},
		"waiting for KV": func(c *call, s *Session) {
			lease := s.SendReserved()
			c.want(`reserved {}`)
			c.sendLease(new(batonv1.Lease))
			testkit.Receive(c.t, "the lease", lease)
		},
		"streaming": func(c *call, s *Session) {
			s.Emit(&batonv1.Token{Id: 7})
			c.want(`token {id: 7}`)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startCall(t, &batonv1.DecodeStart{Prompt: shortPrompt, AwaitKv: true}, nil)
			reach(c, c.session())
			c.drain()
			c.want(`leaving {}`, `leaving {}`)
		})
	}
}

func TestAStreamIsBusyUntilTheGatewayHasItsLastToken(t *testing.T) {
	c := startCall(t, &batonv1.DecodeStart{Prompt: shortPrompt}, nil)
	s := c.session()
	s.EmitChunk([]*batonv1.Token{{Id: 1}, {Id: 2}})
	s.Emit(&batonv1.Token{Id: 3, FinishReason: batonv1.FinishReason_FINISH_REASON_STOP})
	c.want(`token {id: 1, more: true}`, `token {id: 2}`, `token {id: 3, finish_reason: FINISH_REASON_STOP}`)
	if !c.service.Busy() {
		t.Error("a drain would cut the stream")
	}
	c.hangUp()
	testkit.Eventually(t, "the stream has ended", func() bool { return !c.service.Busy() })
}

func TestAStopEndsOnlyItsChoice(t *testing.T) {
	c := startCall(t, &batonv1.DecodeStart{Prompt: shortPrompt, Parameters: &batonv1.Parameters{N: new(int32(2))}}, nil)
	s := c.session()
	c.send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Stop{Stop: 1}})
	testkit.Receive(t, "the choice's end", s.Choices[1].Context.Done())
	if s.Choices[0].Context.Err() != nil {
		t.Error("the other choice has ended too")
	}
}

func TestAFailureComesAfterTheTokensBeforeIt(t *testing.T) {
	c := startCall(t, &batonv1.DecodeStart{Prompt: shortPrompt}, nil)
	s := c.session()
	s.Emit(&batonv1.Token{Id: 1})
	s.Fail(status.Error(codes.Internal, "the engine broke"))
	s.Shed(errors.New("a later reason"))
	c.want(`token {id: 1}`)
	c.wantStatus(codes.Internal, "the engine broke")
}

func TestRefusalsTellTheGatewayWhetherToTryElsewhere(t *testing.T) {
	draining := startCall(t, &batonv1.DecodeStart{Prompt: shortPrompt}, runqueue.ErrDraining)
	draining.want(`leaving {}`)
	draining.wantStatus(codes.Unavailable, "draining")
	startCall(t, &batonv1.DecodeStart{Prompt: shortPrompt}, sched.ErrFull).wantStatus(codes.ResourceExhausted, "already waiting")
	startCall(t, &batonv1.DecodeStart{Incarnation: "earlier"}, nil).wantStatus(codes.Unavailable, "another worker process")

	two := &batonv1.Parameters{MaxTokens: new(int32(2))}
	for want, start := range map[string]*batonv1.DecodeStart{
		"has no tokens":        {},
		"the context holds 10": {Prompt: make([]int32, 11)},
		"n is 1000":            {Prompt: shortPrompt, Parameters: &batonv1.Parameters{N: new(int32(1000))}},
		"has all its 2 tokens": {Prompt: shortPrompt, Parameters: two, Resume: []*batonv1.BegunAnswer{{Tokens: []int32{4, 5}}}},
	} {
		startCall(t, start, nil).wantStatus(codes.InvalidArgument, want)
	}
}
