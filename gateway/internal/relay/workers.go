package relay

import (
	"context"
	"errors"
	"math/rand/v2"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/keys"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
)

var errNoDecoder = &Error{
	Code: codes.Unavailable, Reason: "model_unavailable",
	Message: "no decode worker is ready for this model; wait for one to load, or start `baton worker --role decode`",
}

// anotherMayServe reports whether err is about whoever was asked, not about the request or its key.
func anotherMayServe(ctx context.Context, err error) bool {
	if err == nil || ctx.Err() != nil {
		return false
	}
	if _, limited := errors.AsType[*keys.LimitError](err); limited {
		return false
	}
	code := AsError(err).Code
	return code == codes.Unavailable || code == codes.ResourceExhausted
}

// Peer names a worker for the pool.
func Peer(w *batonv1.Worker) rpc.Peer {
	return rpc.Peer{Address: w.GetAddress(), Incarnation: w.GetIncarnation()}
}

// tokenize asks any decode worker, since the request needs one anyway. It also says whose tokens they are.
func (a *admitted) tokenize(ctx context.Context, model string, request *batonv1.TokenizeRequest) (prompt *batonv1.TokenizedPrompt, tokenizer string, err error) {
	t := attempts{admitted: a, model: model, progress: func() int { return 0 }, fellBack: func(error) {}, mayWait: a.hasNoFallback}
	err = t.run(ctx, func(choose chooser) (*batonv1.Worker, error) {
		decoders := prefer(choose.allowed(a.relay.Fleet.Decoders(model)), choose.trusts)
		if len(decoders) == 0 {
			return nil, errNoDecoder
		}
		decoder := decoders[rand.IntN(len(decoders))]
		conn, release, err := a.relay.Workers.Get(Peer(decoder))
		if err != nil {
			return decoder, err
		}
		defer release()
		var reached peer.Peer
		prompt, err = batonv1.NewTokenizerServiceClient(conn).Tokenize(ctx, request, grpc.Peer(&reached))
		if err != nil && reached.Addr == nil {
			return decoder, blame(ctx, "tokenizing", decoder, err, unreachable)
		} else if err != nil {
			return decoder, blame(ctx, "tokenizing", decoder, err, broken)
		}
		tokenizer = decoder.GetFingerprint().GetTokenizer()
		return decoder, nil
	})
	return prompt, tokenizer, err
}
