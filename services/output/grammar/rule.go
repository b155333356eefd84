// Package grammar implements constrained decoding. A Rule describes a set of byte strings as a context-free grammar,
// and a Matcher follows generated text through it byte by byte, to tell the sampler which tokens are allowed.
//
// llama.cpp has a grammar sampler too, but it puts no bound on its work, and it ends the process on a token that it
// did not expect. Neither is acceptable for grammars that clients supply.
package grammar

import (
	"cmp"
	"errors"
	"slices"
	"unicode/utf8"
)

// Unbounded is the maximum of a Repeat that has no upper limit.
const Unbounded = -1

type kind uint8

const (
	choice kind = iota
	sequence
	repetition
	literal
	byteRange
	// unordered has these items: the separator, a choice of the members, and then the required members again. Those are
	// listed twice only for New, which can then treat the rule as a sequence: it matches some text if all of its items do.
	unordered
)

// Rule matches a set of texts. The zero Rule matches nothing until Define is called.
// Rules may be shared, and may refer to themselves.
type Rule struct {
	kind     kind
	text     string
	items    []*Rule
	min, max int // the bounds of a repetition's count, or of a byteRange
	// required has the members that an unordered rule cannot do without.
	required bitSet
	// terminator is the text that a byteRange must not complete.
	terminator string
}

// Text matches exactly one text.
func Text(text string) *Rule { return &Rule{kind: literal, text: text} }

// Texts matches any one of the texts. It builds a prefix tree, so that a long list is cheap to match.
func Texts(texts ...string) *Rule {
	var options []*Rule
	for texts = slices.Compact(slices.Sorted(slices.Values(texts))); len(texts) > 0; {
		// Take the group of texts that have the same first byte.
		first := texts[0]
		count := 1
		for first != "" && count < len(texts) && texts[count][0] == first[0] {
			count++
		}
		rests := texts[:count]
		// The group is sorted, so its common prefix is that of its first and last texts.
		last := rests[count-1]
		shared := 0
		for shared < len(first) && first[shared] == last[shared] {
			shared++
		}
		option := Text(first[:shared])
		if count > 1 {
			for i := range rests {
				rests[i] = rests[i][shared:]
			}
			option = Seq(option, Texts(rests...))
		}
		options = append(options, option)
		texts = texts[count:]
	}
	return Alt(options...)
}

// Bytes matches one byte from first to last, inclusive.
func Bytes(first, last byte) *Rule { return &Rule{kind: byteRange, min: int(first), max: int(last)} }

// Seq matches its items one after another. With no items, it matches the empty text.
func Seq(items ...*Rule) *Rule { return &Rule{kind: sequence, items: items} }

// Alt matches any one of its items. With no items, it matches nothing.
func Alt(items ...*Rule) *Rule { return &Rule{kind: choice, items: items} }

// Repeat matches item from least to most times.
func Repeat(item *Rule, least, most int) *Rule {
	if most != Unbounded && most < least {
		return Alt()
	}
	return &Rule{kind: repetition, items: []*Rule{item}, min: least, max: most}
}

// Optional matches item or the empty text.
func Optional(item *Rule) *Rule { return Repeat(item, 0, 1) }

// Member is one item of an Unordered rule.
type Member struct {
	Rule     *Rule
	Required bool
}

// Unordered matches one member or more, in any order, with the separator between them. No member comes twice, and each required one comes.
// A plain grammar would need a rule for each subset of the members, so the Matcher keeps track of the subset itself.
func Unordered(separator *Rule, members ...Member) *Rule {
	options := Alt()
	rule := &Rule{kind: unordered, items: []*Rule{separator, options}}
	required := make([]byte, (len(members)+7)/8)
	for i, member := range members {
		options.items = append(options.items, member.Rule)
		if member.Required {
			rule.items = append(rule.items, member.Rule)
			required[i/8] |= 1 << (i % 8)
		}
	}
	rule.required = bitSet(required)
	return rule
}

// bitSet is a set of small numbers. It is a string so that it can be part of a map's key.
type bitSet string

func (s bitSet) has(i int) bool { return i/8 < len(s) && s[i/8]&(1<<(i%8)) != 0 }

func (s bitSet) with(i int) bitSet {
	bits := make([]byte, max(len(s), i/8+1))
	copy(bits, s)
	bits[i/8] |= 1 << (i % 8)
	return bitSet(bits)
}

// Define gives a zero Rule its meaning. Other rules may refer to the zero Rule before that, which allows recursion.
func (r *Rule) Define(as *Rule) { r.items = []*Rule{as} }

// Runes matches the UTF-8 encoding of one character from first to last, inclusive.
func Runes(first, last rune) *Rule {
	const firstSurrogate, lastSurrogate = 0xd800, 0xdfff
	if first > last || first >= firstSurrogate && last <= lastSurrogate {
		return Alt()
	}
	// Split the range until its encodings have one length, and each of their bytes ranges independently of the others.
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

// Grammar is a rule that is ready for matching. It knows which of its rules can never be completed, and a Matcher
// avoids those, so that any prefix which a Matcher allows can be finished. A Grammar is safe for concurrent use.
type Grammar struct {
	root *Rule
	// productive holds the rules that match at least one text.
	productive map[*Rule]bool
	size       int
	// terminator is the one that the grammar's NotCompleting rules have, if it has any.
	terminator string
}

// ErrEmpty is returned for a rule that matches no text.
var ErrEmpty = errors.New("no text fits")

// New makes a Grammar of root. The rules must not change afterwards.
func New(root *Rule) (*Grammar, error) {
	g := &Grammar{root: root, productive: map[*Rule]bool{}}
	// missing counts, for each rule, the items that must still be proved productive before the rule is.
	missing := map[*Rule]int{root: root.requiredItems()}
	users := map[*Rule][]*Rule{}
	var proved []*Rule
	for unseen := []*Rule{root}; len(unseen) > 0; {
		rule := pop(&unseen)
		g.terminator = cmp.Or(g.terminator, rule.terminator)
		if rule.requiredItems() == 0 {
			proved = append(proved, rule)
		}
		for _, item := range rule.items {
			if _, seen := missing[item]; !seen {
				missing[item] = item.requiredItems()
				unseen = append(unseen, item)
			}
			users[item] = append(users[item], rule)
		}
	}
	for len(proved) > 0 {
		rule := pop(&proved)
		g.productive[rule] = true
		for _, user := range users[rule] {
			missing[user]--
			if missing[user] == 0 {
				proved = append(proved, user)
			}
		}
	}
	g.size = len(missing)
	if !g.productive[root] {
		return nil, ErrEmpty
	}
	return g, nil
}

// requiredItems returns how many of a rule's items must be productive for the rule to be productive.
func (r *Rule) requiredItems() int {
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

// Size returns the number of rules in the grammar.
func (g *Grammar) Size() int { return g.size }
