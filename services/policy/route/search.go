package route

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// maxPairs is how many pairs of workers are all weighed. Beyond it, routing's work grows with the workers and not with their pairs.
const maxPairs = 64

// search finds the routes that are worth weighing for one request.
type search struct {
	router   Router
	view     View
	request  Request
	namings  []naming
	prefills []*prefill
	locals   []*route
	// promised is the longest prefix that a worker is already going to compute.
	promised int
	// mismatch is why the latest pair that was tried cannot work.
	mismatch error
}

// naming is the prompt as the workers of one model know it, and who has it cached.
type naming struct {
	model *batonv1.Fingerprint
	chain kvtransfer.Chain
	cover []segment
}

func newSearch(router Router, view View, r Request, split bool) *search {
	s := &search{router: router, view: view, request: r}
	if split {
		for _, c := range view.Prefillers {
			s.prefills = append(s.prefills, s.estimate(c))
		}
	}
	decoders := view.Decoders
	if router == RoundRobin {
		decoders = decoders[view.Turn%len(decoders):][:1]
	}
	for _, c := range decoders {
		s.locals = append(s.locals, localRoute(newDecoding(s.estimate(c), r), r))
	}
	for _, x := range s.locals {
		s.charge(x)
	}
	return s
}

func (s *search) estimate(c *Candidate) *prefill {
	model := c.GetFingerprint()
	i := slices.IndexFunc(s.namings, func(n naming) bool { return kvtransfer.SameKeys(n.model, model) })
	if i < 0 {
		n := naming{model: model, chain: s.request.Chain(model).Remembering()}
		if s.router != RoundRobin {
			n.cover = segments(slices.Concat(s.view.Decoders, s.view.Prefillers), n.chain)
		}
		i, s.namings = len(s.namings), append(s.namings, n)
	}
	p := newPrefill(c, s.request, s.namings[i].chain, s.namings[i].cover)
	if p.follows() {
		s.promised = max(s.promised, p.from)
	}
	return p
}

func (s *search) charge(x *route) {
	x.chargeRepeat(s.promised)
	x.chargeThrottling(s.request)
}

// pair returns the routes of each of these decode workers with each of those prefill workers.
func (s *search) pair(locals []*route, prefills []*prefill) (splits []*route) {
	for _, local := range locals {
		for _, p := range prefills {
			if err := canPair(p.Candidate, local.decoder.Candidate, s.request.Tokens); err != nil {
				s.mismatch = err
				continue
			}
			split := splitRoute(local.decoder, p, s.request)
			s.charge(split)
			splits = append(splits, split)
		}
	}
	return splits
}

// splits are all pairs in a small fleet. In a large one it takes the best prefill worker for the most
// promising decode workers, and then weighs every decode worker with that.
func (s *search) splits() (splits []*route) {
	if len(s.locals) == 1 || len(s.locals)*len(s.prefills) <= maxPairs {
		return s.pair(s.locals, s.prefills)
	}
	promising := slices.SortedFunc(slices.Values(s.locals), func(a, b *route) int { return cmp.Compare(a.cost, b.cost) })
	for some := range slices.Chunk(promising, max(1, maxPairs/2/len(s.prefills))) {
		splits = s.pair(some, s.prefills)
		if len(splits) > 0 {
			return s.pair(s.locals, []*prefill{cheapest(splits, s.view, s.request).computer})
		}
	}
	return nil
}

// obstacle says why there are no splits.
func (s *search) obstacle() error {
	if s.mismatch != nil {
		return s.mismatch
	}
	err := fmt.Errorf("no prefill worker of %s is available", s.locals[0].decoder.GetModel())
	if s.view.Unheard > 0 {
		return fmt.Errorf("%w: NATS does not reach %d", err, s.view.Unheard)
	}
	return err
}

func canPair(prefiller, decoder *Candidate, prompt int) error {
	if err := kvtransfer.Compatible(prefiller.GetFingerprint(), decoder.GetFingerprint()); err != nil {
		return fmt.Errorf("%s cannot pair with %s: %w", prefiller.GetId(), decoder.GetId(), err)
	}
	if !prefiller.Holds(prompt - 1) {
		return fmt.Errorf("the context of %s holds only %d tokens", prefiller.GetId(), prefiller.GetCapacity().GetContextTokens())
	}
	return nil
}
