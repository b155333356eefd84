// Package grammar describes the texts that an answer may be, and follows an answer
// through such a description byte by byte.
//
// llama.cpp has a grammar sampler too, but it puts no bound on its work, and ends the
// process on a token that it did not expect. Clients write these grammars.
package grammar

import (
	"errors"
	"slices"
	"unicode/utf8"
)

// Unbounded is the most repetitions, where there is no most.
const Unbounded = -1

type kind uint8

const (
	choice kind = iota
	sequence
	repetition
	literal
	byteRange
)

// Rule is a set of texts. The zero Rule is the empty set, until Define.
// Rules may be shared, and may refer to themselves.
type Rule struct {
	kind     kind
	text     string
	items    []*Rule
	min, max int // repetitions, or bytes
}

// Text is exactly one text.
func Text(text string) *Rule { return &Rule{kind: literal, text: text} }

// Texts is any one of some texts. Those that begin alike share a rule, so a long list costs little to follow.
func Texts(texts ...string) *Rule {
	var options []*Rule
	for texts = slices.Compact(slices.Sorted(slices.Values(texts))); len(texts) > 0; {
		first, count := texts[0], 1
		for first != "" && count < len(texts) && texts[count][0] == first[0] {
			count++
		}
		shared, rests := 0, texts[:count]
		for last := rests[count-1]; shared < len(first) && first[shared] == last[shared]; {
			shared++
		}
		option := Text(first[:shared])
		if count > 1 {
			for i := range rests {
				rests[i] = rests[i][shared:]
			}
			option = Seq(option, Texts(rests...))
		}
		options, texts = append(options, option), texts[count:]
	}
	return Alt(options...)
}

// Bytes is one byte from first to last.
func Bytes(first, last byte) *Rule { return &Rule{kind: byteRange, min: int(first), max: int(last)} }

// Seq is its items one after another.
func Seq(items ...*Rule) *Rule { return &Rule{kind: sequence, items: items} }

// Alt is any one of its items.
func Alt(items ...*Rule) *Rule { return &Rule{kind: choice, items: items} }

// Repeat is item from least to most times.
func Repeat(item *Rule, least, most int) *Rule {
	if most != Unbounded && most < least {
		return Alt()
	}
	return &Rule{kind: repetition, items: []*Rule{item}, min: least, max: most}
}

// Optional is item or the empty text.
func Optional(item *Rule) *Rule { return Repeat(item, 0, 1) }

// Define gives a zero Rule its meaning, after other rules have come to refer to it.
func (r *Rule) Define(as *Rule) { r.items = []*Rule{as} }

// Runes is one character from first to last, in UTF-8.
func Runes(first, last rune) *Rule {
	const firstSurrogate, lastSurrogate = 0xd800, 0xdfff
	if first > last || first >= firstSurrogate && last <= lastSurrogate {
		return Alt()
	}
	// Cut the range until each byte of its characters varies apart from the others.
	cuts := []rune{utf8.RuneSelf, 0x800, firstSurrogate, lastSurrogate + 1, 0x10000}
	for bits := 6; bits < 6*utf8.RuneLen(last); bits += 6 {
		if first>>bits != last>>bits {
			tail := rune(1)<<bits - 1
			cuts = append(cuts, (first+tail)&^tail, (last+1)&^tail)
		}
	}
	for _, cut := range cuts {
		if first < cut && cut <= last {
			return Alt(Runes(first, cut-1), Runes(cut, last))
		}
	}
	low, high := string(first), string(last)
	bytes := make([]*Rule, len(low))
	for i := range bytes {
		bytes[i] = Bytes(low[i], high[i])
	}
	return Seq(bytes...)
}

// Grammar is a rule with its dead ends found, so that whatever it lets begin can be finished.
// It is safe for concurrent use.
type Grammar struct {
	root *Rule
	live map[*Rule]bool
	size int
}

// ErrEmpty is returned for a rule that no text fits.
var ErrEmpty = errors.New("no text fits")

// New fixes root's meaning; its rules must not change afterwards.
func New(root *Rule) (*Grammar, error) {
	g := &Grammar{root: root, live: map[*Rule]bool{}}
	// missing counts the items that must yet prove live for a rule to be.
	missing, users := map[*Rule]int{root: root.needs()}, map[*Rule][]*Rule{}
	var proved []*Rule
	for unseen := []*Rule{root}; len(unseen) > 0; {
		rule := pop(&unseen)
		if rule.needs() == 0 {
			proved = append(proved, rule)
		}
		for _, item := range rule.items {
			if _, seen := missing[item]; !seen {
				missing[item], unseen = item.needs(), append(unseen, item)
			}
			users[item] = append(users[item], rule)
		}
	}
	for len(proved) > 0 {
		rule := pop(&proved)
		g.live[rule] = true
		for _, user := range users[rule] {
			missing[user]--
			if missing[user] == 0 {
				proved = append(proved, user)
			}
		}
	}
	g.size = len(missing)
	if !g.live[root] {
		return nil, ErrEmpty
	}
	return g, nil
}

func (r *Rule) needs() int {
	switch r.kind {
	case choice:
		return 1
	case repetition:
		return min(1, r.min)
	default:
		return len(r.items)
	}
}

func pop[T any](stack *[]T) T {
	last := len(*stack) - 1
	top := (*stack)[last]
	*stack = slices.Delete(*stack, last, last+1)
	return top
}

// Size returns how many rules New had to look at.
func (g *Grammar) Size() int { return g.size }
