package schema

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode"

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
	// anyCharacter matches one character of a JSON string. It forbids the \u escape of a surrogate, which is half a character.
	anyCharacter = g.Alt(characters([]rune{0, unicode.MaxRune}), g.Text(`\/`), g.Seq(g.Text(`\u`),
		g.Alt(g.Seq(g.Alt(digit, g.Bytes('a', 'c'), g.Bytes('A', 'C'), g.Bytes('e', 'f'), g.Bytes('E', 'F')), hex),
			g.Seq(g.Alt(g.Text("d"), g.Text("D")), g.Bytes('0', '7'))), hex, hex))
	anyText = g.Repeat(anyCharacter, 0, g.Unbounded)
)

func quoted(content *g.Rule) *g.Rule { return g.Seq(g.Text(`"`), content, g.Text(`"`)) }

// characters matches one character from some ranges, escaped as a JSON string requires. ranges holds pairs of first and last.
func characters(ranges []rune) *g.Rule {
	var options []*g.Rule
	var escapes []string
	for pair := range slices.Chunk(ranges, 2) {
		first := pair[0]
		for r := first; r <= min(pair[1], '\\'); r++ {
			if r < ' ' || r == '"' || r == '\\' {
				options = append(options, g.Runes(first, r-1))
				escapes = append(escapes, escaped(string(r)))
				first = r + 1
			}
		}
		options = append(options, g.Runes(first, pair[1]))
	}
	return g.Alt(append(options, g.Texts(escapes...))...)
}

func escaped(text string) string {
	withQuotes := jsontree.Quote(text)
	return withQuotes[1 : len(withQuotes)-1]
}

func stringRule(c *compilation, all conjunction) *g.Rule {
	least, most := lengthBounds(c, all, "minLength", "maxLength")
	free := quoted(g.Repeat(anyCharacter, least, most))
	// A pattern takes precedence over a format, since the specification does not require a format to be enforced.
	keyword := "pattern"
	values := c.find(all, keyword, jsontree.String)
	if len(values) == 0 {
		keyword = "format"
		values = c.find(all, keyword, jsontree.String)
	}
	if len(values) == 0 {
		return free
	}
	source := values[0].Text
	if slices.ContainsFunc(values, func(v *node) bool { return v.Text != source }) {
		c.refuse(keyword, " twice on one string")
	}
	if keyword == "format" {
		if formats[source] == "" {
			c.refuse(keyword, fmt.Sprintf(" as %.40q; use one of: %s", source, strings.Join(slices.Sorted(maps.Keys(formats)), ", ")))
			return free
		}
		source = "^(?:" + formats[source] + ")$"
	}
	p, err := compilePattern(c, source)
	if most == g.Unbounded {
		most = infiniteLength
	}
	switch {
	case err != nil:
		c.refuse(keyword, ": "+err.Error())
		return free
	case p.least >= least && p.most <= most:
		// The pattern keeps within the lengths by itself.
	case p.unit != nil:
		p.rule = g.Repeat(p.unit, max(least, p.least), min(most, p.most))
	default:
		c.refuse(keyword, ` beside a "minLength" or "maxLength" that it can break; put the lengths in a pattern`)
	}
	return quoted(p.rule)
}

var (
	foldsCase   = regexp.MustCompile(`\(\?[a-zA-Z]*i`)
	beyondASCII = regexp.MustCompile(`[^\x00-\x7f]|\\x\{`)
)

func compilePattern(c *compilation, source string) (fragment, error) {
	const longest = 4096
	if len(source) > longest {
		return fragment{}, fmt.Errorf("it has more than %d bytes", longest)
	}
	if known, ok := c.patterns[source]; ok {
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
		c.patterns[source] = f
	}
	return f, err
}
