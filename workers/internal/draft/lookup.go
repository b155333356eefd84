// Package draft proposes a sequence's next tokens for speculative decoding: by prompt lookup, or with a draft model.
package draft

import (
	"math/bits"

	"github.com/baton/baton/services/policy/sched"
)

const (
	// ngram is how many of a sequence's last tokens must occur earlier in it.
	ngram = 3
	// outputBuckets is the size of the table over a choice's own output.
	outputBuckets = 2048
	// These are the acceptance rates that are assumed at first: for a new match, and for a match that has been right before.
	firstPrior = 0.3
	nextPrior  = 0.5
)

// Table maps the hash of an n-gram to the position after its latest occurrence. A colliding n-gram overwrites the entry.
type Table []int32

// NewTable indexes a prompt.
func NewTable(prompt []int32) Table {
	t := make(Table, 2<<bits.Len(uint(len(prompt))))
	for end := ngram; end < len(prompt); end++ {
		*t.bucket(prompt, end) = int32(end)
	}
	return t
}

// bucket returns the entry of the n-gram that ends at end.
func (t Table) bucket(tokens []int32, end int) *int32 {
	var hash uint64
	for _, token := range tokens[end-ngram : end] {
		hash = (hash + uint64(token) + 1) * 0x9e3779b97f4a7c15
	}
	return &t[hash>>32&uint64(len(t)-1)]
}

// find returns the position after an earlier occurrence of the sequence's last n-gram, or 0.
func (t Table) find(tokens []int32) (position int) {
	end := len(tokens)
	position = int(*t.bucket(tokens, end))
	if position < ngram || [ngram]int32(tokens[position-ngram:]) != [ngram]int32(tokens[end-ngram:]) {
		return 0
	}
	return position
}

// Lookup is prompt lookup for one choice. It checks its prediction against every new token, whether or not
// that was drafted, so learning its acceptance rate costs no engine time.
type Lookup struct {
	prompt, output Table
	// predicted is the position of the token that is expected to come again next, or 0 without a match.
	predicted int
	// confirmed is set if the present match has already predicted a token.
	confirmed   bool
	first, next sched.AcceptanceRate
}

// NewLookup returns a Lookup for the start of a choice. Choices can share the prompt's table.
func NewLookup(prompt Table) *Lookup {
	return &Lookup{prompt: prompt, output: make(Table, outputBuckets)}
}

// Observe takes in the sequence after each new token.
func (l *Lookup) Observe(tokens []int32) {
	last := len(tokens) - 1
	if last < ngram {
		return
	}
	*l.output.bucket(tokens, last) = int32(last)
	if l.predicted > 0 {
		right := tokens[l.predicted] == tokens[last]
		if l.confirmed {
			l.next.Observe(right)
		} else {
			l.first.Observe(right)
		}
		if right {
			l.predicted++
			l.confirmed = true
			return
		}
	}
	l.confirmed = false
	l.predicted = l.output.find(tokens)
	if l.predicted == 0 {
		l.predicted = l.prompt.find(tokens)
	}
}

// AcceptanceRates returns the chance that the first draft is accepted, which is 0 without a match, and that of each later one.
func (l *Lookup) AcceptanceRates() (first, next float64) {
	next = l.next.Estimate(nextPrior)
	switch {
	case l.predicted == 0:
		return 0, next
	case l.confirmed:
		return next, next
	default:
		return l.first.Estimate(firstPrior), next
	}
}

// Draft returns the tokens that followed the match. If they run out at the sequence's end, they repeat.
func (l *Lookup) Draft(tokens []int32, count int) []int32 {
	following := tokens[l.predicted:]
	drafts := make([]int32, count)
	for i := range drafts {
		drafts[i] = following[i%len(following)]
	}
	return drafts
}
