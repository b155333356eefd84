package decode

import (
	"cmp"
	"sync"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/internal/line"
)

// outbox never blocks the loop, so a slow reader delays nobody else. max_tokens and n bound it.
type outbox struct {
	posted line.Signal

	mu     sync.Mutex
	tokens []*batonv1.Token
	err    error
}

func (o *outbox) post(token *batonv1.Token, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if token != nil {
		o.tokens = append(o.tokens, token)
	}
	o.err = cmp.Or(o.err, err)
	o.posted.Raise()
}

func (o *outbox) take() ([]*batonv1.Token, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	tokens := o.tokens
	o.tokens = nil
	return tokens, o.err
}
