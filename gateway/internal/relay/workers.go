package relay

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/fleet"
	"github.com/baton/baton/gateway/internal/keys"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/rpc"
)

// attempts is how many workers are tried for each stage before the first token.
const attempts = 3

var errNoDecoder = &Error{
	Code: codes.Unavailable, Reason: "model_unavailable",
	Message: "no decode worker is ready for this model; wait for one to load, or start `baton worker --role decode`",
}

// onDecoder runs call on the decode worker that choose picks, and on another if call
// asks for that. It returns the last worker's error when none is left.
func (r *Relay) onDecoder(model string, choose func(fleet.View) (policy.Candidate, error), call func(policy.Candidate) (again bool, err error)) error {
	var tried []string
	var failure error
	for range attempts {
		decoder, release, err := r.Fleet.Claim(model, 0, func(view fleet.View) (policy.Candidate, error) {
			if view.Decoders = without(view.Decoders, tried); len(view.Decoders) == 0 {
				return policy.Candidate{}, errNoDecoder
			}
			return choose(view)
		})
		if err != nil {
			return cmp.Or(failure, err)
		}
		var again bool
		again, failure = call(decoder)
		release()
		if !again {
			break
		}
		tried = append(tried, decoder.GetIncarnation())
	}
	return failure
}

func without(candidates []policy.Candidate, incarnations []string) []policy.Candidate {
	return slices.DeleteFunc(candidates, func(c policy.Candidate) bool { return slices.Contains(incarnations, c.GetIncarnation()) })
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

func peer(c policy.Candidate) rpc.Peer {
	return rpc.Peer{Address: c.GetAddress(), Incarnation: c.GetIncarnation()}
}

// tokenize asks a decode worker, since the request needs one anyway. It also says whose tokens they are.
func (r *Relay) tokenize(ctx context.Context, model string, request *batonv1.TokenizeRequest) (prompt *batonv1.TokenizedPrompt, tokenizer string, err error) {
	choose := func(view fleet.View) (policy.Candidate, error) {
		decoder, _ := policy.Decoder(view.Decoders, 0)
		return decoder, nil
	}
	err = r.onDecoder(model, choose, func(decoder policy.Candidate) (bool, error) {
		conn, release, err := r.Workers.Get(peer(decoder))
		if err != nil {
			return true, err
		}
		defer release()
		if prompt, err = batonv1.NewTokenizerServiceClient(conn).Tokenize(ctx, request); err != nil {
			failure := workerError(ctx, "tokenizing", decoder.GetId(), err)
			return anotherMayServe(ctx, failure), failure
		}
		tokenizer = decoder.GetFingerprint().GetTokenizer()
		return false, nil
	})
	return prompt, tokenizer, err
}
