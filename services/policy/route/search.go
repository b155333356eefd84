package route

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// search finds and prices the options for one request.
type search struct {
	router  Router
	view    View
	request Request
	// prompts has the prompt once for each set of weights among the workers.
	prompts []keyedPrompt
	// decoders has an estimate for each worker that was considered for its streams.
	decoders []*decodeEstimate
	jobs     []*jobEstimate
	locals   []*option
	// shortened is set if some workers were left out.
	shortened bool
	// pendingPrefix is the longest prefix of the prompt that some worker is already going to compute.
	pendingPrefix int
	// mismatch is why the latest pair of workers that could not pair failed to.
	mismatch error
}

// keyedPrompt is the prompt's block keys for one model, and where its prefix is cached.
type keyedPrompt struct {
	model    *batonv1.Fingerprint
	chain    kvtransfer.Chain
	segments []segment
}

// newSearch prices the local options. It estimates the prefill workers only if splits are wanted.
// Of each list of workers it considers about as many as limit says.
func newSearch(router Router, view View, r Request, wantSplits bool, limit int) *search {
	s := &search{router: router, view: view, request: r}
	decoders, prefillers := view.Decoders, view.Prefillers
	if !wantSplits {
		prefillers = nil
	}
	if router == RoundRobin {
		decoders = []*Candidate{decoders[view.Turn%len(decoders)]}
	} else if max(len(decoders), len(prefillers)) > limit {
		chain := s.promptFor(decoders[0].GetFingerprint()).chain
		decoders = shortlist(decoders, limit, r, chain, decodeLoad)
		prefillers = shortlist(prefillers, limit, r, chain, prefillLoad)
		s.shortened = true
	}
	for _, c := range decoders {
		s.locals = append(s.locals, localOption(s.estimateDecode(c), r))
	}
	for _, c := range prefillers {
		s.jobs = append(s.jobs, s.estimateJob(c))
	}
	// The surcharges depend on pendingPrefix, which is known only now.
	for _, o := range s.locals {
		s.addSurcharges(o)
	}
	return s
}

func (s *search) estimateDecode(c *Candidate) *decodeEstimate {
	if i := slices.IndexFunc(s.decoders, func(d *decodeEstimate) bool { return d.Candidate == c }); i >= 0 {
		return s.decoders[i]
	}
	d := estimateDecode(s.estimate(c), s.request)
	if s.view.elastic() {
		d.decodeCost += d.elasticCost(s.request)
	}
	s.decoders = append(s.decoders, d)
	return d
}

func (s *search) estimateJob(c *Candidate) *jobEstimate {
	if s.view.elastic() && c.GetElastic() {
		own := s.estimateDecode(c)
		return estimateJob(own.prefillEstimate, own, s.request)
	}
	var streams *decodeEstimate
	if partner := s.view.partnerOf(c); partner != nil {
		streams = s.estimateDecode(partner)
	}
	return estimateJob(s.estimate(c), streams, s.request)
}

func (s *search) estimate(c *Candidate) *prefillEstimate {
	prompt := s.promptFor(c.GetFingerprint())
	p := estimatePrefill(c, s.request, prompt.chain, prompt.segments)
	if partner := s.view.partnerOf(c); partner != nil {
		p.shareDeviceWith(partner, s.request)
	}
	if p.sharesPendingPrefix() {
		s.pendingPrefix = max(s.pendingPrefix, p.start)
	}
	return p
}

func (s *search) promptFor(model *batonv1.Fingerprint) keyedPrompt {
	for _, known := range s.prompts {
		if kvtransfer.SameKeys(known.model, model) {
			return known
		}
	}
	prompt := keyedPrompt{model: model, chain: s.request.Chain(model).Memoized()}
	if s.router != RoundRobin {
		prompt.segments = cachedSegments(s.view.all(), prompt.chain)
	}
	s.prompts = append(s.prompts, prompt)
	return prompt
}

func (s *search) addSurcharges(o *option) {
	o.chargeRepeat(s.pendingPrefix)
	o.chargeThrottling(s.request)
}

// splits returns the split of each local option's worker with each worker that could take the job.
func (s *search) splits() (splits []*option) {
	for _, local := range s.locals {
		for _, job := range s.jobs {
			if job.Candidate == local.decoder.Candidate {
				continue
			}
			if err := checkPair(job.Candidate, local.decoder.Candidate, s.request.Tokens); err != nil {
				s.mismatch = err
				continue
			}
			split := splitOption(local.decoder, job, s.request)
			s.addSurcharges(split)
			if s.view.elastic() && job.GetPartner() == "" {
				split.charge(idleKVSpace, job.idleSpace(local.decoder.Candidate, s.request))
			}
			splits = append(splits, split)
		}
	}
	return splits
}

func byCost(a, b *option) int { return cmp.Compare(a.cost, b.cost) }

const (
	// Options whose costs differ by less than tieShare of the least cost are chosen among at random.
	tieShare = 0.02
	// stickyShare takes the place of tieShare for requests that should stay together.
	stickyShare = 0.5
	// maxPeerGateways bounds how much the other gateways widen that margin.
	maxPeerGateways = 4
)

// cheapest picks among the options that are about as cheap as the cheapest, by adding a random amount to each cost. Other gateways
// see the same reports, and may each have just sent a request like this one to any worker, so they widen the range of that amount.
func (s *search) cheapest(options []*option) *option {
	r := s.request
	best := slices.MinFunc(options, byCost)
	margin := tieShare * best.cost
	if r.Sticky {
		margin = stickyShare * best.cost
	}
	peers := float64(min(s.view.PeerGateways, maxPeerGateways))
	decodeMargin := margin + peers*2*float64(min(r.MaxTokens, typicalOutput))*best.decoder.addedStep
	prefillMargin := margin + peers*2*best.prefiller.work

	least := math.Inf(1)
	for _, o := range options {
		if o.cost > least {
			continue
		}
		perturbed := o.cost + decodeMargin*o.decoder.random(r.Seed) + prefillMargin*o.prefiller.random(r.Seed)
		// Where nothing has been measured yet, all costs are equal, and the worker with the fewest requests wins.
		if perturbed < least || perturbed == least && o.decoder.requests() < best.decoder.requests() {
			best = o
			least = perturbed
		}
	}
	return best
}

// obstacle says why there are no splits.
func (s *search) obstacle() error {
	if s.mismatch != nil {
		return s.mismatch
	}
	err := fmt.Errorf("no prefill worker of %s is available", s.locals[0].decoder.GetModel())
	if s.view.OffBus > 0 {
		return fmt.Errorf("%w: NATS does not reach %d", err, s.view.OffBus)
	}
	return err
}

// checkPair says why two workers cannot split a prompt of so many tokens, if they cannot.
func checkPair(prefiller, decoder *Candidate, promptTokens int) error {
	if err := kvtransfer.Compatible(prefiller.GetFingerprint(), decoder.GetFingerprint()); err != nil {
		return fmt.Errorf("%s cannot pair with %s: %w", prefiller.GetId(), decoder.GetId(), err)
	}
	if !prefiller.Holds(promptTokens - 1) {
		return fmt.Errorf("the context of %s holds only %d tokens", prefiller.GetId(), prefiller.GetCapacity().GetContextTokens())
	}
	return nil
}
