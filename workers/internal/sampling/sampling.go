// Package sampling picks each next token from the logits, according to the request's sampling parameters and grammar.
//
// The random numbers for a token depend only on the seed, the choice's index and the token's position. A sequence that is
// preempted and recomputed, or migrated to another worker, therefore draws the same numbers.
package sampling

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"strings"
	"sync"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/workers/engine"
)

// Params are the sampling parameters and the compiled grammar that all choices of one prompt share. Gateways validate the
// parameters' ranges; this package only promises not to panic or hang on any value.
type Params struct {
	parameters *batonv1.Parameters
	prompt     []int32
	vocabulary engine.Vocabulary
	// initial is the grammar's matcher before any output. It is nil if the output is unconstrained.
	initial *grammar.Matcher
	// markerPieces has the texts of the control tokens that the output format uses as markers, such as <tool_call>. Control
	// tokens normally have no text, but the grammar and the gateway must see these.
	markerPieces map[int32][]byte
}

// NewParams returns the rules for a request, and compiles its grammar if it has one.
func NewParams(vocabulary engine.Vocabulary, start *batonv1.DecodeStart) (*Params, error) {
	r := &Params{
		parameters:   cmp.Or(start.GetParameters(), &batonv1.Parameters{}),
		prompt:       start.GetPrompt(),
		vocabulary:   vocabulary,
		markerPieces: map[int32][]byte{},
	}
	formatTexts := formats.Texts(start.GetForm())
	for _, special := range vocabulary.Specials() {
		if special.Control && strings.Contains(formatTexts, special.Text) {
			r.markerPieces[special.ID] = []byte(special.Text)
		}
	}
	g, err := formats.Grammar(start.GetForm(), r.parameters.GetResponseFormat())
	if g != nil {
		r.initial = g.Matcher()
	}
	return r, err
}

// piece returns the text that a token adds to the output.
func (r *Params) piece(token int32) []byte {
	if piece := r.vocabulary.Piece(token); len(piece) > 0 {
		return piece
	}
	return r.markerPieces[token]
}

// Sampler samples the tokens of one choice.
type Sampler struct {
	*Params
	index   int32
	sampled int
	// counts has how often each token occurs in the output. With a repetition penalty it also has the prompt's tokens, with a
	// count of 0, because that penalty applies to them and the other penalties do not.
	counts map[int32]int
	// matcher is the grammar's state after the output so far. It is nil if the output is unconstrained.
	matcher *grammar.Matcher
}

// Sampler returns a sampler for the choice with that index, at the start of its output. Under a grammar, the samplers of
// one prompt share state, so only one goroutine at a time may use them.
func (r *Params) Sampler(index int32) *Sampler {
	s := &Sampler{Params: r, index: index, counts: map[int32]int{}}
	if r.parameters.RepetitionPenalty != nil {
		for _, token := range r.prompt {
			s.counts[token] = 0
		}
	}
	if r.initial != nil {
		s.matcher = r.initial.Fork()
	}
	return s
}

// Replay advances the sampler over tokens that another worker generated, as if it had sampled them itself.
func (s *Sampler) Replay(tokens []int32) error {
	for _, id := range tokens {
		if err := s.accept(id); err != nil {
			return err
		}
	}
	return nil
}

// accept records a token as the next one of the output.
func (s *Sampler) accept(id int32) error {
	s.sampled++
	s.counts[id]++
	if s.matcher == nil || s.stopsAt(id) {
		return nil
	}
	return s.matcher.Accept(s.piece(id))
}

func (s *Sampler) stopsAt(id int32) bool {
	return s.vocabulary.IsEnd(id) && !s.parameters.GetIgnoreEos()
}

// orOne returns the value of an optional parameter whose default is 1.
func orOne(value *float64) float64 {
	if value == nil {
		return 1
	}
	return *value
}

var (
	errInvalidLogits = errors.New("the model's logits are not numbers; its weights or KV are damaged")
	errNoToken       = errors.New("the vocabulary has no token that the answer's grammar allows")
)

var logitBuffers = sync.Pool{New: func() any { return new([]float32) }}

// Next samples the next token, and sets its finish reason if the output ends with it. It does not modify logits.
func (s *Sampler) Next(logits []float32) (*batonv1.Token, error) {
	id, err := s.choose(logits)
	if err != nil {
		return nil, err
	}
	err = s.accept(id)

	token := &batonv1.Token{Id: id, Index: s.index}
	if s.stopsAt(id) {
		token.FinishReason = batonv1.FinishReason_FINISH_REASON_STOP
		return token, nil
	}
	token.Piece = s.piece(id)
	if s.parameters.GetLogprobs() {
		token.Logprob = logprobOf(s.vocabulary, logits, id, max(0, int(s.parameters.GetTopLogprobs())))
	}
	if s.matcher != nil && s.matcher.Finished() {
		token.FinishReason = batonv1.FinishReason_FINISH_REASON_STOP
	}
	return token, err
}

// choose draws a token that the grammar and min_tokens allow.
//
// Masking the vocabulary is slow and most draws are allowed, so it first draws without a mask, and masks only if that
// token is forbidden. The second draw uses fresh random numbers, which keeps the allowed tokens' relative probabilities.
func (s *Sampler) choose(logits []float32) (int32, error) {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], uint64(s.parameters.GetSeed()))
	binary.LittleEndian.PutUint64(seed[8:], uint64(len(s.prompt)+s.sampled))
	binary.LittleEndian.PutUint64(seed[16:], uint64(s.index))
	random := rand.NewChaCha8(seed)

	buffer, _ := logitBuffers.Get().(*[]float32)
	defer logitBuffers.Put(buffer)
	// The logits belong to the engine, so they are copied before the first change. Most draws change none.
	copyLogits := sync.OnceFunc(func() {
		*buffer = append((*buffer)[:0], logits...)
		logits = *buffer
	})
	if s.hasPenalties() || len(s.parameters.GetLogitBias()) > 0 {
		copyLogits()
		s.applyPenaltiesAndBias(logits)
	}
	token, ok := pick(logits, s.parameters, random)
	if !ok {
		return 0, errInvalidLogits
	}
	if s.allows(token) {
		return token, nil
	}
	copyLogits()
	for id := range logits {
		if !s.allows(int32(id)) {
			logits[id] = minusInfinity
		}
	}
	if s.matcher != nil && s.matcher.Err() != nil {
		return 0, s.matcher.Err()
	}
	token, ok = pick(logits, s.parameters, random)
	if !ok {
		return 0, errNoToken
	}
	return token, nil
}

// allows reports whether a token may come next.
func (s *Sampler) allows(token int32) bool {
	if !s.vocabulary.IsEnd(token) {
		if s.matcher == nil {
			return true
		}
		// A token without text would never advance the grammar.
		piece := s.piece(token)
		return len(piece) > 0 && s.matcher.Allows(piece)
	}
	if s.parameters.GetIgnoreEos() {
		return s.matcher == nil
	}
	return s.sampled >= int(s.parameters.GetMinTokens()) && (s.matcher == nil || s.matcher.Complete())
}

func (s *Sampler) hasPenalties() bool {
	p := s.parameters
	return orOne(p.RepetitionPenalty) != 1 || p.GetFrequencyPenalty() != 0 || p.GetPresencePenalty() != 0
}

func (s *Sampler) applyPenaltiesAndBias(logits []float32) {
	p := s.parameters
	repetition := float32(orOne(p.RepetitionPenalty))
	if s.hasPenalties() {
		for token, count := range s.counts {
			if logits[token] > 0 {
				logits[token] /= repetition
			} else {
				logits[token] *= repetition
			}
			logits[token] -= float32(float64(count)*p.GetFrequencyPenalty() + float64(min(count, 1))*p.GetPresencePenalty())
		}
	}
	for token, bias := range p.GetLogitBias() {
		if token >= 0 && int(token) < len(logits) {
			logits[token] += float32(bias)
		}
	}
}
