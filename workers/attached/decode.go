package attached

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	formats "github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/decode"
	"github.com/baton/baton/workers/engine/remote"
	"github.com/baton/baton/workers/internal/line"
)

// request is the answers to one prompt. Each is a request of its own to the server.
type request struct {
	*entry
	worker  *Worker
	start   *batonv1.DecodeStart
	answers []*answer
	leases  chan *batonv1.Lease
	// begun is closed with the first token.
	begun chan struct{}
	// report is the first answer's.
	report *batonv1.DecodeReport

	mu     sync.Mutex
	stream decode.Stream
}

func (r *request) send(response *batonv1.DecodeResponse) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stream.Send(response)
}

// Decode implements DecodeService.
func (w *Worker) Decode(stream decode.Stream) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	if first.GetStart().GetIncarnation() != w.config.Incarnation {
		return status.Error(codes.Unavailable, "the request was meant for another worker process")
	}
	r, err := w.newRequest(first.GetStart(), stream)
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	if err := w.join(r.entry); errors.Is(err, line.ErrDraining) {
		_ = r.send(decode.Leaving())
		return status.Error(codes.Unavailable, err.Error())
	} else if err != nil {
		return status.Error(codes.ResourceExhausted, err.Error())
	}
	defer w.leave(r.entry)
	err = r.run(stream.Context())
	if err == nil {
		// The gateway closes the stream once it has the last token. Until then a drain must wait.
		<-stream.Context().Done()
	}
	return err
}

func (w *Worker) newRequest(start *batonv1.DecodeStart, stream decode.Stream) (*request, error) {
	prompt, parameters := start.GetPrompt(), cmp.Or(start.GetParameters(), new(batonv1.Parameters))
	r := &request{worker: w, start: start, stream: stream, leases: make(chan *batonv1.Lease, 1), begun: make(chan struct{}), report: new(batonv1.DecodeReport)}
	rule, begun := remote.RuleOf(start.GetForm(), parameters.GetResponseFormat()), start.GetResume()
	if len(begun) == 0 {
		for index := range max(1, parameters.GetN()) {
			begun = append(begun, &batonv1.BegunAnswer{Index: index})
		}
	} else if rule.GetSchema()+rule.GetStructuralTag() != "" {
		return nil, errors.New("a server cannot go on with an answer that a grammar holds")
	}
	if len(begun) > formats.MaxPerPrompt || len(begun) > 1 && w.server.NeedsPeer {
		return nil, fmt.Errorf("n is not supported: this server cannot take %d answers to a prompt", len(begun))
	}
	most := int32(w.server.ContextTokens - len(prompt) + 1)
	most = min(most, cmp.Or(parameters.GetMaxTokens(), most))
	for _, b := range begun {
		tokens, done := slices.Concat(prompt, b.GetTokens()), int32(len(b.GetTokens()))
		if err := w.checkLength(len(tokens)); err != nil {
			return nil, err
		}
		if done >= most {
			return nil, fmt.Errorf("answer %d already has all its %d tokens", b.GetIndex(), most)
		}
		own := proto.CloneOf(parameters)
		own.N, own.Stop, own.ResponseFormat = nil, nil, nil
		own.MaxTokens, own.MinTokens = new(most-done), max(0, min(most, parameters.GetMinTokens())-done)
		// A seed takes a server off its fastest sampler.
		own.Seed = new(parameters.GetSeed() + int64(b.GetIndex()))
		if start.GetSeedDrawn() {
			own.Seed = nil
		}
		r.answers = append(r.answers, &answer{
			request: r, index: b.GetIndex(), earlier: b,
			asked: remote.Request{Prompt: tokens, Salt: start.GetCache().GetSalt(), Sampling: &batonv1.Sampling{Parameters: own, Rule: rule}},
		})
	}
	tokens := r.answers[0].asked.Prompt
	r.entry = &entry{
		urgency: start.GetUrgency(), chain: w.chain(start.GetCache().GetSalt(), tokens), slots: len(r.answers), prompt: len(tokens),
		reserved: len(tokens) + len(r.answers)*sched.Reservation(0, 0, int(most)), computes: !start.GetAwaitKv(), resumed: len(start.GetResume()) > 0,
	}
	return r, nil
}

var errStopped = errors.New("the answer has met a stop string")

func (r *request) run(ctx context.Context) error {
	var leaving sync.WaitGroup
	defer leaving.Wait()
	group, ctx := errgroup.WithContext(ctx)
	leaving.Go(func() {
		decode.AskToLeave(ctx, r.worker.config.Draining, func() { _ = r.send(decode.Leaving()) })
	})
	for i, a := range r.answers {
		var own context.Context
		own, a.stop = context.WithCancelCause(ctx)
		group.Go(func() error {
			defer a.stop(nil)
			err := a.run(own, i == 0)
			if errors.Is(context.Cause(own), errStopped) {
				return nil
			}
			return err
		})
	}
	// Ends with the stream, which ends when Decode returns.
	go r.listen()
	return group.Wait()
}

func (r *request) listen() {
	for {
		message, err := r.stream.Recv()
		if err != nil {
			return
		}
		switch kind := message.GetKind().(type) {
		case *batonv1.DecodeRequest_Source:
			select {
			case r.leases <- kind.Source.GetLease():
			default:
			}
		case *batonv1.DecodeRequest_Stop:
			if i := slices.IndexFunc(r.answers, func(a *answer) bool { return a.index == kind.Stop }); i >= 0 {
				r.answers[i].stop(errStopped)
			}
		}
	}
}
