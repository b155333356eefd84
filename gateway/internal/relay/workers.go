package relay

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/keys"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/rpc"
)

// attempts is how many workers are tried for each stage before the first token.
const attempts = 3

var errNoDecoder = &Error{
	Code: codes.Unavailable, Reason: "model_unavailable",
	Message: "no decode worker is ready for this model; wait for one to load, or start `baton worker --role decode`",
}

// onDecoders makes attempts, each on a decode worker that the earlier ones did not use, for as long as they
// ask for another. An attempt that finds no worker returns none. The error is then the last worker's.
func onDecoders(attempt func(tried []string) (used *batonv1.Worker, again bool, err error)) (failure error) {
	var tried []string
	for range attempts {
		used, again, err := attempt(tried)
		if used == nil {
			return cmp.Or(failure, err)
		}
		if failure = err; !again {
			break
		}
		tried = append(tried, used.GetIncarnation())
	}
	return failure
}

func without(workers []*batonv1.Worker, incarnations []string) []*batonv1.Worker {
	return slices.DeleteFunc(workers, func(w *batonv1.Worker) bool { return slices.Contains(incarnations, w.GetIncarnation()) })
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

func peer(w *batonv1.Worker) rpc.Peer {
	return rpc.Peer{Address: w.GetAddress(), Incarnation: w.GetIncarnation()}
}

// tokenize asks any decode worker, since the request needs one anyway. It also says whose tokens they are.
func (r *Relay) tokenize(ctx context.Context, model string, request *batonv1.TokenizeRequest) (prompt *batonv1.TokenizedPrompt, tokenizer string, err error) {
	err = onDecoders(func(tried []string) (*batonv1.Worker, bool, error) {
		decoders := without(r.Fleet.Decoders(model), tried)
		if len(decoders) == 0 {
			return nil, false, errNoDecoder
		}
		decoder := decoders[rand.IntN(len(decoders))]
		conn, release, err := r.Workers.Get(peer(decoder))
		if err != nil {
			return decoder, true, err
		}
		defer release()
		if prompt, err = batonv1.NewTokenizerServiceClient(conn).Tokenize(ctx, request); err != nil {
			failure := workerError(ctx, "tokenizing", decoder.GetId(), err)
			return decoder, anotherMayServe(ctx, failure), failure
		}
		tokenizer = decoder.GetFingerprint().GetTokenizer()
		return decoder, false, nil
	})
	return prompt, tokenizer, err
}
