package schema

import (
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"unicode"

	g "github.com/baton/baton/services/output/grammar"
)

// infiniteLength stands for an unbounded length in a fragment.
const infiniteLength = 1<<31 - 1

// fragment is a compiled part of a regular expression. Its rule matches text as the current quoting spells it.
type fragment struct {
	rule        *g.Rule
	least, most int // the bounds of its length in characters
	// unit is set if the fragment repeats a single character class. Its length can then be narrowed by minLength and maxLength.
	unit *g.Rule
}

var emptyFragment = fragment{rule: g.Seq()}

func anyFragment(c *compilation) fragment {
	character := anyCharacter(c)
	return fragment{rule: g.Repeat(character, 0, g.Unbounded), most: infiniteLength, unit: character}
}

// then concatenates two fragments.
func (f fragment) then(next fragment) fragment {
	switch {
	case f == emptyFragment:
		return next
	case next == emptyFragment:
		return f
	}
	return fragment{
		rule:  g.Seq(f.rule, next.rule),
		least: min(infiniteLength, f.least+next.least),
		most:  min(infiniteLength, f.most+next.most),
	}
}

var escapes = regexp.MustCompile(`\\u[0-9a-fA-F]{4}|\\.`)

// fromECMAScript rewrites \uXXXX, the one common escape of JSON Schema's regular expressions that Go's syntax lacks.
func fromECMAScript(source string) string {
	return escapes.ReplaceAllStringFunc(source, func(escape string) string {
		if len(escape) == len(`\u0000`) {
			return `\x{` + escape[2:] + `}`
		}
		return escape
	})
}

// compileRegexp compiles a regular expression. JSON Schema's patterns are not anchored, so any text may come
// before the expression if openStart is set, and after it if openEnd is set, unless it has an anchor there.
func compileRegexp(c *compilation, e *syntax.Regexp, openStart, openEnd bool) (f fragment, err error) {
	c.charge(1 + len(e.Rune)/8)
	switch {
	case c.failed():
		return f, c.err
	case e.Op == syntax.OpCapture:
		return compileRegexp(c, e.Sub[0], openStart, openEnd)
	case e.Op == syntax.OpConcat:
		f = emptyFragment
		for i, sub := range e.Sub {
			next, err := compileRegexp(c, sub, openStart && i == 0, openEnd && i == len(e.Sub)-1)
			if err != nil {
				return f, err
			}
			f = f.then(next)
		}
		return f, nil
	case e.Op == syntax.OpAlternate:
		var options []*g.Rule
		f.least = infiniteLength
		for _, sub := range e.Sub {
			option, err := compileRegexp(c, sub, openStart, openEnd)
			if err != nil {
				return f, err
			}
			options = append(options, option.rule)
			f.least = min(f.least, option.least)
			f.most = max(f.most, option.most)
		}
		f.rule = g.Alt(options...)
		return f, nil
	case e.Op == syntax.OpBeginText && openStart:
		f = emptyFragment
		openStart = false
	case e.Op == syntax.OpEndText && openEnd:
		f = emptyFragment
		openEnd = false
	default:
		f, err = compileAtom(c, e)
		if err != nil {
			return f, err
		}
	}
	if openStart {
		f = anyFragment(c).then(f)
	}
	if openEnd {
		f = f.then(anyFragment(c))
	}
	return f, nil
}

func compileAtom(c *compilation, e *syntax.Regexp) (fragment, error) {
	switch e.Op {
	case syntax.OpEmptyMatch:
		return emptyFragment, nil
	case syntax.OpLiteral:
		f := emptyFragment
		ignoreCase := e.Flags&syntax.FoldCase != 0
		for _, r := range e.Rune {
			ranges := []rune{r, r}
			for other := unicode.SimpleFold(r); ignoreCase && other != r && other <= unicode.MaxASCII; other = unicode.SimpleFold(other) {
				ranges = append(ranges, other, other)
			}
			f = f.then(compileClass(c, ranges))
		}
		return f, nil
	case syntax.OpCharClass:
		return compileClass(c, e.Rune), nil
	case syntax.OpAnyChar:
		return compileClass(c, allCharacters), nil
	case syntax.OpAnyCharNotNL:
		// ECMAScript's dot excludes more line terminators than Go's.
		return compileClass(c, []rune{0, '\n' - 1, '\n' + 1, '\r' - 1, '\r' + 1, '\u2027', '\u202a', unicode.MaxRune}), nil
	case syntax.OpStar:
		return compileRepeat(c, e.Sub[0], 0, g.Unbounded)
	case syntax.OpPlus:
		return compileRepeat(c, e.Sub[0], 1, g.Unbounded)
	case syntax.OpQuest:
		return compileRepeat(c, e.Sub[0], 0, 1)
	case syntax.OpRepeat:
		return compileRepeat(c, e.Sub[0], e.Min, e.Max)
	default:
		return fragment{}, errors.New(`it has \b, or an anchor that is not at its start or end`)
	}
}

func compileClass(c *compilation, ranges []rune) fragment {
	key := fmt.Sprintf("class %p %v", c.quoting, ranges)
	rule := c.cachedRule(key, 2*len(ranges), func() *g.Rule { return c.quoting.characters(ranges) })
	return fragment{rule: rule, least: 1, most: 1}
}

func compileRepeat(c *compilation, e *syntax.Regexp, least, most int) (fragment, error) {
	item, err := compileRegexp(c, e, false, false)
	f := fragment{
		rule:  g.Repeat(item.rule, least, most),
		least: min(infiniteLength, item.least*least),
		most:  min(infiniteLength, item.most*most),
	}
	if most == g.Unbounded {
		f.most = infiniteLength
	}
	if item.least == 1 && item.most == 1 {
		f.unit = item.rule
	}
	return f, err
}
