package schema

import (
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"unicode"

	g "github.com/baton/baton/services/output/grammar"
)

// endless stands for any length that no schema states.
const endless = 1<<31 - 1

// fragment is part of a regular expression, as the inside of a JSON string.
type fragment struct {
	rule        *g.Rule
	least, most int // characters
	// unit is set if the fragment is one class of character, repeated.
	unit *g.Rule
}

var (
	nothing  = fragment{rule: g.Seq()}
	anything = fragment{rule: anyText, most: endless, unit: anyCharacter}
)

func (f fragment) then(next fragment) fragment {
	switch {
	case f == nothing:
		return next
	case next == nothing:
		return f
	}
	return fragment{rule: g.Seq(f.rule, next.rule), least: min(endless, f.least+next.least), most: min(endless, f.most+next.most)}
}

var escapes = regexp.MustCompile(`\\u[0-9a-fA-F]{4}|\\.`)

// fromECMAScript respells the one common escape that Go's syntax lacks.
func fromECMAScript(source string) string {
	return escapes.ReplaceAllStringFunc(source, func(escape string) string {
		if len(escape) == len(`\u0000`) {
			return `\x{` + escape[2:] + `}`
		}
		return escape
	})
}

// fragment compiles an expression. A pattern is searched for, so any text may stand
// at an open start or end, unless an anchor closes it.
func (c *compilation) fragment(e *syntax.Regexp, openStart, openEnd bool) (f fragment, err error) {
	switch {
	case !c.spend(1 + len(e.Rune)/8):
		return f, c.err
	case e.Op == syntax.OpCapture:
		return c.fragment(e.Sub[0], openStart, openEnd)
	case e.Op == syntax.OpConcat:
		f = nothing
		for i, sub := range e.Sub {
			next, err := c.fragment(sub, openStart && i == 0, openEnd && i == len(e.Sub)-1)
			if err != nil {
				return f, err
			}
			f = f.then(next)
		}
		return f, nil
	case e.Op == syntax.OpAlternate:
		var options []*g.Rule
		f.least = endless
		for _, sub := range e.Sub {
			option, err := c.fragment(sub, openStart, openEnd)
			if err != nil {
				return f, err
			}
			options, f.least, f.most = append(options, option.rule), min(f.least, option.least), max(f.most, option.most)
		}
		f.rule = g.Alt(options...)
		return f, nil
	case e.Op == syntax.OpBeginText && openStart:
		f, openStart = nothing, false
	case e.Op == syntax.OpEndText && openEnd:
		f, openEnd = nothing, false
	default:
		f, err = c.atom(e)
		if err != nil {
			return f, err
		}
	}
	if openStart {
		f = anything.then(f)
	}
	if openEnd {
		f = f.then(anything)
	}
	return f, nil
}

func (c *compilation) atom(e *syntax.Regexp) (fragment, error) {
	switch e.Op {
	case syntax.OpEmptyMatch:
		return nothing, nil
	case syntax.OpLiteral:
		f := nothing
		for _, r := range e.Rune {
			ranges := []rune{r, r}
			for other := unicode.SimpleFold(r); e.Flags&syntax.FoldCase != 0 && other != r && other <= unicode.MaxASCII; other = unicode.SimpleFold(other) {
				ranges = append(ranges, other, other)
			}
			f = f.then(c.class(ranges))
		}
		return f, nil
	case syntax.OpCharClass:
		return c.class(e.Rune), nil
	case syntax.OpAnyChar:
		return c.class([]rune{0, unicode.MaxRune}), nil
	case syntax.OpAnyCharNotNL:
		// ECMAScript's dot leaves out more line ends than Go's.
		return c.class([]rune{0, '\n' - 1, '\n' + 1, '\r' - 1, '\r' + 1, '\u2027', '\u202a', unicode.MaxRune}), nil
	case syntax.OpStar:
		return c.repeat(e.Sub[0], 0, g.Unbounded)
	case syntax.OpPlus:
		return c.repeat(e.Sub[0], 1, g.Unbounded)
	case syntax.OpQuest:
		return c.repeat(e.Sub[0], 0, 1)
	case syntax.OpRepeat:
		return c.repeat(e.Sub[0], e.Min, e.Max)
	default:
		return fragment{}, errors.New(`it has \b, or an anchor that is not at its start or end`)
	}
}

func (c *compilation) class(ranges []rune) fragment {
	rule := c.share(fmt.Sprint("class ", ranges), 2*len(ranges), func() *g.Rule { return characters(ranges) })
	return fragment{rule: rule, least: 1, most: 1}
}

func (c *compilation) repeat(e *syntax.Regexp, least, most int) (fragment, error) {
	item, err := c.fragment(e, false, false)
	f := fragment{rule: g.Repeat(item.rule, least, most), least: min(endless, item.least*least), most: min(endless, item.most*most)}
	if most == g.Unbounded {
		f.most = endless
	}
	if item.least == 1 && item.most == 1 {
		f.unit = item.rule
	}
	return f, err
}
