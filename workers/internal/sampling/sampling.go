// Package sampling picks each next token from the logits, within what the request allows.
//
// A draw depends only on the seed, the answer's index and the position, so a sequence
// that is recomputed or moved draws the same numbers.
package sampling

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"sync"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/workers/engine"
)

// Rules are what the answers to one prompt share. They take any numbers without panicking; gateways judge their ranges.
type Rules struct {
	parameters *batonv1.Parameters
	prompt     []int32
	vocabulary engine.Vocabulary
	start      *grammar.Matcher // nil if the answer is free
	// spelled has the pieces of the control tokens that mark parts of the answer.
	spelled map[int32][]byte
}

// NewRules compiles a request's grammar, if it has one.
func NewRules(vocabulary engine.Vocabulary, start *batonv1.DecodeStart) (*Rules, error) {
	r := &Rules{parameters: cmp.Or(start.GetParameters(), &batonv1.Parameters{}), prompt: start.GetPrompt(), vocabulary: vocabulary, spelled: map[int32][]byte{}}
	for _, special := range vocabulary.Specials() {
		if special.Control && formats.Uses(start.GetForm(), special.Text) {
			r.spelled[special.ID] = []byte(special.Text)
		}
	}
	g, err := formats.Grammar(start.GetForm(), r.parameters.GetResponseFormat())
	if g != nil {
		r.start = g.Matcher()
	}
	return r, err
}

func (r *Rules) piece(token int32) []byte {
	if piece := r.vocabulary.Piece(token); len(piece) > 0 {
		return piece
	}
	return r.spelled[token]
}

// Sampler serves one answer.
type Sampler struct {
	*Rules
	index   int32
	sampled int
	// uses counts each token in the output. Prompt tokens are in it, with 0, if they are penalized.
	uses    map[int32]int
	matcher *grammar.Matcher
}

// Sampler returns one for the start of an answer. Under a grammar, the samplers of one prompt share state, and are for one goroutine.
func (r *Rules) Sampler(index int32) *Sampler {
	s := &Sampler{Rules: r, index: index, uses: map[int32]int{}}
	if r.parameters.RepetitionPenalty != nil {
		for _, token := range r.prompt {
			s.uses[token] = 0
		}
	}
	if r.start != nil {
		s.matcher = r.start.Fork()
	}
	return s
}

// Replay brings it to where it would be after picking these tokens.
func (s *Sampler) Replay(tokens []int32) error {
	for _, id := range tokens {
		if err := s.take(id); err != nil {
			return err
		}
	}
	return nil
}

func (s *Sampler) take(id int32) error {
	s.sampled++
	s.uses[id]++
	if s.matcher == nil || s.stopsAt(id) {
		return nil
	}
	return s.matcher.Accept(s.piece(id))
}

func (s *Sampler) stopsAt(id int32) bool {
	return s.vocabulary.IsEnd(id) && !s.parameters.GetIgnoreEos()
}

// orOne reads a factor that changes nothing when it is absent.
func orOne(value *float64) float64 {
	if value == nil {
		return 1
	}
	return *value
}

var (
	errNoNumbers = errors.New("the model's logits are not numbers; its weights or KV are damaged")
	errNoToken   = errors.New("the vocabulary has no token that the answer's grammar allows")
)

var logitBuffers = sync.Pool{New: func() any { return new([]float32) }}

// Next picks a token, and says whether the answer stops with it. It leaves logits as they are.
func (s *Sampler) Next(logits []float32) (*batonv1.Token, error) {
	id, err := s.choose(logits)
	if err != nil {
		return nil, err
	}
	err = s.take(id)

	token := &batonv1.Token{Id: id, Index: s.index}
	if s.stopsAt(id) {
		token.FinishReason = batonv1.FinishReason_FINISH_REASON_STOP
		return token, nil
	}
	token.Piece = s.piece(id)
	if s.parameters.GetLogprobs() {
		token.Logprob = s.logprob(logits, id)
	}
	if s.matcher != nil && s.matcher.Finished() {
		token.FinishReason = batonv1.FinishReason_FINISH_REASON_STOP
	}
	return token, err
}

// choose tests one draw before it tests the whole vocabulary, since most draws are allowed.
// The second draw takes another number, which keeps the allowed tokens' odds as they were.
func (s *Sampler) choose(logits []float32) (int32, error) {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], uint64(s.parameters.GetSeed()))
	binary.LittleEndian.PutUint64(seed[8:], uint64(len(s.prompt)+s.sampled))
	binary.LittleEndian.PutUint64(seed[16:], uint64(s.index))
	random := rand.NewChaCha8(seed)

	buffer, _ := logitBuffers.Get().(*[]float32)
	defer logitBuffers.Put(buffer)
	// Most draws change no logit, and need no copy.
	writable := sync.OnceFunc(func() {
		*buffer = append((*buffer)[:0], logits...)
		logits = *buffer
	})
	if s.penalizes() || len(s.parameters.GetLogitBias()) > 0 {
		writable()
		s.adjust(logits)
	}
	token, ok := pick(logits, s.parameters, random)
	if !ok {
		return 0, errNoNumbers
	}
	if s.allows(token) {
		return token, nil
	}
	writable()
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

func (s *Sampler) allows(token int32) bool {
	if !s.vocabulary.IsEnd(token) {
		// A token without text would make no progress.
		return s.matcher == nil || len(s.piece(token)) > 0 && s.matcher.Allows(s.piece(token))
	}
	if s.parameters.GetIgnoreEos() {
		return s.matcher == nil
	}
	return s.sampled >= int(s.parameters.GetMinTokens()) && (s.matcher == nil || s.matcher.Complete())
}

func (s *Sampler) penalizes() bool {
	p := s.parameters
	return orOne(p.RepetitionPenalty) != 1 || p.GetFrequencyPenalty() != 0 || p.GetPresencePenalty() != 0
}

func (s *Sampler) adjust(logits []float32) {
	p := s.parameters
	repetition := float32(orOne(p.RepetitionPenalty))
	if s.penalizes() {
		for token, uses := range s.uses {
			if logits[token] > 0 {
				logits[token] /= repetition
			} else {
				logits[token] *= repetition
			}
			logits[token] -= float32(float64(uses)*p.GetFrequencyPenalty() + float64(min(uses, 1))*p.GetPresencePenalty())
		}
	}
	for token, bias := range p.GetLogitBias() {
		if token >= 0 && int(token) < len(logits) {
			logits[token] += float32(bias)
		}
	}
}
