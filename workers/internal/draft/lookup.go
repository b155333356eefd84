// Package draft guesses a sequence's next tokens: by finding its latest ones earlier in it, or with a small model.
package draft

import (
	"math/bits"

	"github.com/baton/baton/services/policy/sched"
)

const (
	// gram is how many tokens must match.
	gram = 3
	// outputSlots is the size of the table of an answer's own tokens.
	outputSlots = 2048
	// The chances before anything has been seen, of a new match and of one that has held.
	firstPrior, nextPrior = 0.3, 0.5
)

// Table gives the position that followed the latest occurrence of a gram, unless another gram took its slot.
type Table []int32

// NewTable indexes a prompt.
func NewTable(prompt []int32) Table {
	t := make(Table, 2<<bits.Len(uint(len(prompt))))
	for end := gram; end < len(prompt); end++ {
		*t.slot(prompt, end) = int32(end)
	}
	return t
}

func (t Table) slot(tokens []int32, end int) *int32 {
	var hash uint64
	for _, token := range tokens[end-gram : end] {
		hash = (hash + uint64(token) + 1) * 0x9e3779b97f4a7c15
	}
	return &t[hash>>32&uint64(len(t)-1)]
}

func (t Table) find(tokens []int32) (position int) {
	end := len(tokens)
	position = int(*t.slot(tokens, end))
	if position < gram || [gram]int32(tokens[position-gram:]) != [gram]int32(tokens[end-gram:]) {
		return 0
	}
	return position
}

// Lookup follows one answer. It scores its guesses against every token, drafted or not, so learning its odds costs no engine time.
type Lookup struct {
	prompt, output Table
	// at is the position of the token that it expects next, or 0. held is set if the match has been right before.
	at          int
	held        bool
	first, next sched.Odds
}

// NewLookup returns one for the start of an answer.
func NewLookup(prompt Table) *Lookup {
	return &Lookup{prompt: prompt, output: make(Table, outputSlots)}
}

// See takes in the sequence after each new token.
func (l *Lookup) See(tokens []int32) {
	last := len(tokens) - 1
	if last < gram {
		return
	}
	*l.output.slot(tokens, last) = int32(last)
	if l.at > 0 {
		right, odds := tokens[l.at] == tokens[last], &l.first
		if l.held {
			odds = &l.next
		}
		odds.Observe(right)
		if right {
			l.at, l.held = l.at+1, true
			return
		}
	}
	l.at, l.held = l.output.find(tokens), false
	if l.at == 0 {
		l.at = l.prompt.find(tokens)
	}
}

// Chances returns that of its first draft, which is 0 without a match, and that of each later one.
func (l *Lookup) Chances() (first, next float64) {
	next = l.next.Chance(nextPrior)
	switch {
	case l.at == 0:
		return 0, next
	case l.held:
		return next, next
	default:
		return l.first.Chance(firstPrior), next
	}
}

// Draft returns so many tokens. A match near the end repeats itself.
func (l *Lookup) Draft(tokens []int32, count int) []int32 {
	drafts, period := make([]int32, count), tokens[l.at:]
	for i := range drafts {
		drafts[i] = period[i%len(period)]
	}
	return drafts
}
