package schema

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"

	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/output/jsontree"
)

const (
	// The 29th of February is allowed only in years that are divisible by 4 and not by 100, and in 2000.
	date = `(?:[1-9]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)` +
		`|(?:[1-9]\d(?:0[48]|[2468][048]|[13579][26])|2000)-02-29)`
	clock    = `(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,6})?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)`
	hostname = `[a-z0-9]{1,30}(?:-[a-z0-9]{1,15}){0,2}(?:\.[a-z0-9]{1,20}(?:-[a-z0-9]{1,20})?){0,3}\.[a-z]{2,12}`
	octet    = `(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`
	group    = `[0-9a-f]{1,4}`
	period   = `T(?:\d{1,6}H(?:\d{1,6}M(?:\d{1,6}S)?)?|\d{1,6}M(?:\d{1,6}S)?|\d{1,6}S)`
)

// formats has a pattern for each supported value of "format". A pattern allows the format's usual values, and no invalid one.
var formats = map[string]string{
	"date":      date,
	"time":      clock,
	"date-time": date + "T" + clock,
	"duration":  `P(?:\d{1,4}W|(?:\d{1,4}Y(?:\d{1,4}M(?:\d{1,4}D)?)?|\d{1,4}M(?:\d{1,4}D)?|\d{1,4}D)(?:` + period + `)?|` + period + `)`,
	"email":     `[\w+-]{1,20}(?:\.[\w+-]{1,20})?@` + hostname,
	"hostname":  hostname,
	"uri":       `https?://` + hostname + `(?::\d{1,4})?(?:[/?](?:[\w.~!$&'()*+,;=:@/?-]|%[0-9A-F]{2}){0,500})?`,
	"ipv4":      octet + `(?:\.` + octet + `){3}`,
	"ipv6":      group + `(?::` + group + `){7}|(?:` + group + `(?::` + group + `){0,3})?::(?:` + group + `(?::` + group + `){0,2})?`,
	"uuid":      `[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}`,
}

var (
	hex = g.Alt(digit, g.Bytes('a', 'f'), g.Bytes('A', 'F'))
	// unicodeEscape matches JSON's optional escapes. It forbids the \u escape of a surrogate, which is half a character.
	unicodeEscape = g.Alt(g.Text(`\/`), g.Seq(g.Text(`\u`),
		g.Alt(g.Seq(g.Alt(digit, g.Bytes('a', 'c'), g.Bytes('A', 'C'), g.Bytes('e', 'f'), g.Bytes('E', 'F')), hex),
			g.Seq(g.Alt(g.Text("d"), g.Text("D")), g.Bytes('0', '7'))), hex, hex))
)

// anyCharacter matches one character in the current quoting.
func anyCharacter(c *compilation) *g.Rule {
	character := compileClass(c, allCharacters).rule
	if c.quoting.unicodeEscapes {
		return g.Alt(character, unicodeEscape)
	}
	return character
}

func stringRule(c *compilation, all conjunction) *g.Rule {
	options := make([]*g.Rule, len(c.notation.Strings))
	for i, quoting := range c.notation.Strings {
		c.quoting = quoting
		options[i] = quoting.enclose(contentRule(c, all))
	}
	return g.Alt(options...)
}

// contentRule matches what is between a string's quotes.
func contentRule(c *compilation, all conjunction) *g.Rule {
	least, most := lengthBounds(c, all, "minLength", "maxLength")
	keyword, p, found := patternOf(c, all)
	if !found {
		return g.Repeat(anyCharacter(c), least, most)
	}
	if most == g.Unbounded {
		most = infiniteLength
	}
	switch {
	case p.least >= least && p.most <= most:
		// The pattern keeps within the lengths by itself.
	case p.unit != nil:
		p.rule = g.Repeat(p.unit, max(least, p.least), min(most, p.most))
	default:
		c.refuse(keyword, ` beside a "minLength" or "maxLength" that it can break; put the lengths in a pattern`)
	}
	return p.rule
}

// patternOf compiles a string's "pattern", or else its "format", and says which of the two that was.
//
// A pattern takes precedence, since the specification does not require a format to be enforced. But schema generators
// spell a format out as a pattern too, often with a lookahead. If such a pattern cannot be compiled, the format stands for it.
func patternOf(c *compilation, all conjunction) (keyword string, p fragment, found bool) {
	pattern, hasPattern := onlyText(c, all, "pattern")
	var patternErr error
	if hasPattern {
		p, patternErr = compilePattern(c, pattern)
		if patternErr == nil {
			return "pattern", p, true
		}
	}
	format, hasFormat := onlyText(c, all, "format")
	switch {
	case formats[format] != "":
		p, err := compilePattern(c, "^(?:"+formats[format]+")$")
		return "format", p, err == nil
	case hasPattern:
		c.refuse("pattern", ": "+patternErr.Error())
	case hasFormat:
		c.refuse("format", fmt.Sprintf(" as %.40q; use one of: %s", format, strings.Join(slices.Sorted(maps.Keys(formats)), ", ")))
	}
	return "", fragment{}, false
}

// onlyText returns the value of a keyword that one string can have only once.
func onlyText(c *compilation, all conjunction, keyword string) (text string, found bool) {
	values := c.find(all, keyword, jsontree.String)
	if len(values) == 0 {
		return "", false
	}
	if slices.ContainsFunc(values, func(v *node) bool { return v.Text != values[0].Text }) {
		c.refuse(keyword, " twice on one string")
	}
	return values[0].Text, true
}

var (
	foldsCase   = regexp.MustCompile(`\(\?[a-zA-Z]*i`)
	beyondASCII = regexp.MustCompile(`[^\x00-\x7f]|\\x\{`)
)

type quotedPattern struct {
	source  string
	quoting *Quoting
}

func compilePattern(c *compilation, source string) (fragment, error) {
	const longest = 4096
	if len(source) > longest {
		return fragment{}, fmt.Errorf("it has more than %d bytes", longest)
	}
	key := quotedPattern{source, c.quoting}
	if known, ok := c.patterns[key]; ok {
		return known, nil
	}
	respelled := fromECMAScript(source)
	if foldsCase.MatchString(source) && beyondASCII.MatchString(respelled) {
		return fragment{}, errors.New("it ignores case beyond ASCII, which takes too long to work out")
	}
	const unicodeClassWork = 500
	c.charge(len(source) + unicodeClassWork*strings.Count(strings.ToLower(source), `\p`))
	if c.failed() {
		return fragment{}, c.err
	}
	expression, err := syntax.Parse(respelled, syntax.Perl)
	if err != nil {
		return fragment{}, err
	}
	f, err := compileRegexp(c, expression, true, true)
	if err == nil {
		c.patterns[key] = f
	}
	return f, err
}
