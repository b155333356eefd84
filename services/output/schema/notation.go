package schema

import (
	"maps"
	"slices"
	"strings"
	"unicode"

	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/output/jsontree"
)

// Notation says how values are written. Many models write a tool's arguments in something other than JSON.
type Notation struct {
	// Strings are the ways to write a string.
	Strings []*Quoting
	// Open and Close enclose every value that is not a string.
	Open, Close   *g.Rule
	Object, Array Brackets
	// Keys is the notation of an object's keys, of which only Strings is used. Colon follows a key.
	Keys  *Notation
	Colon *g.Rule
	// Members is the notation of the values in an object or an array.
	Members *Notation
	// PythonWords allows True, False and None as well.
	PythonWords bool
}

// Brackets are what an object or an array has before its first member, before each next one, and after its last.
// Empty is the whole text of one without members.
type Brackets struct{ First, Next, Last, Empty *g.Rule }

// Quoting is one way to write a string.
type Quoting struct {
	Open, Close *g.Rule
	// Escapes has the spelling of each ASCII character that cannot stand for itself. With an empty spelling, it cannot be written.
	Escapes map[rune]string
	// Terminator, if set, is a text that the string cannot contain.
	Terminator string
	// KeyEnd is set for keys without quotes, and is the text that follows one. A key that the schema names can
	// have any character after its first, as long as it does not contain that text.
	KeyEnd string
	// unicodeEscapes allows \u and \/, as JSON does.
	unicodeEscapes bool
}

// longestIndent bounds indentation, so that a model cannot generate white space for ever.
const longestIndent = 32

var (
	space       = g.Optional(g.Alt(g.Text(" "), g.Seq(g.Text("\n"), g.Repeat(g.Alt(g.Text(" "), g.Text("\t")), 0, longestIndent))))
	doubleQuote = quotedBy('"', "")
	// plainJSON is the default notation.
	plainJSON = JSON(doubleQuote)
)

// JSON returns JSON's notation, with the given ways to write strings and keys.
func JSON(quotings ...*Quoting) *Notation {
	brackets := func(open, end string) Brackets {
		return Brackets{
			First: g.Seq(g.Text(open), space), Next: g.Seq(g.Text(","), space), Last: g.Seq(space, g.Text(end)), Empty: g.Text(open + end),
		}
	}
	n := &Notation{
		Strings: quotings, Open: g.Seq(), Close: g.Seq(), Object: brackets("{", "}"), Array: brackets("[", "]"),
		Colon: g.Seq(g.Text(":"), g.Optional(g.Text(" "))),
	}
	n.Keys = n
	n.Members = n
	return n
}

// JSONOrPython returns a notation that takes both JSON and Python's literals. No string can contain the terminator, except in escapes.
func JSONOrPython(terminator string) *Notation {
	n := JSON(quotedBy('"', terminator), quotedBy('\'', terminator))
	n.PythonWords = true
	return n
}

// quotedBy returns the quoting that has JSON's escapes, with the given quotation mark.
func quotedBy(mark rune, terminator string) *Quoting {
	escapes := map[rune]string{mark: `\` + string(mark), '\\': `\\`}
	for r := range ' ' {
		escapes[r] = strings.Trim(jsontree.Quote(string(r)), `"`)
	}
	quote := g.Text(string(mark))
	return &Quoting{Open: quote, Close: quote, Escapes: escapes, Terminator: terminator, unicodeEscapes: true}
}

// enclose puts the brackets around the members of an object or array.
func (b Brackets) enclose(members *g.Rule, mayBeEmpty bool) *g.Rule {
	filled := g.Seq(b.First, members, b.Last)
	if mayBeEmpty {
		return g.Alt(filled, b.Empty)
	}
	return filled
}

func (q *Quoting) enclose(content *g.Rule) *g.Rule { return g.Seq(q.Open, content, q.Close) }

// characters matches one character from some ranges, as the quoting spells it. ranges holds pairs of first and last.
func (q *Quoting) characters(ranges []rune) *g.Rule {
	var plain []*g.Rule
	var escapes []string
	special := slices.Sorted(maps.Keys(q.Escapes))
	for pair := range slices.Chunk(ranges, 2) {
		first := pair[0]
		for _, r := range special {
			if r < first || r > pair[1] {
				continue
			}
			plain = append(plain, g.Runes(first, r-1))
			first = r + 1
			if q.Escapes[r] != "" {
				escapes = append(escapes, q.Escapes[r])
			}
		}
		plain = append(plain, g.Runes(first, pair[1]))
	}
	return g.Alt(g.NotCompleting(q.Terminator, g.Alt(plain...)), g.Texts(escapes...))
}

// spell returns a text as it is written between the quotes. It reports false if the quoting cannot write it.
func (q *Quoting) spell(text string) (string, bool) {
	var spelled strings.Builder
	for i, r := range text {
		escape, special := q.Escapes[r]
		switch {
		case escape != "":
			spelled.WriteString(escape)
		case special && (i == 0 || q.KeyEnd == ""):
			return "", false
		default:
			spelled.WriteRune(r)
		}
	}
	contains := func(marker string) bool { return marker != "" && strings.Contains(text, marker) }
	return spelled.String(), !contains(q.Terminator) && !contains(q.KeyEnd)
}

// texts matches any one of the strings.
func (n *Notation) texts(texts ...string) *g.Rule {
	options := make([]*g.Rule, len(n.Strings))
	for i, q := range n.Strings {
		var spellings []string
		for _, text := range texts {
			if spelled, ok := q.spell(text); ok {
				spellings = append(spellings, spelled)
			}
		}
		options[i] = q.enclose(g.Texts(spellings...))
	}
	return g.Alt(options...)
}

var pythonWords = map[string]string{"true": "True", "false": "False", "null": "None"}

// scalars matches any one of the numbers, booleans and nulls, which are given as JSON.
func (n *Notation) scalars(texts ...string) *g.Rule {
	spellings := slices.Clone(texts)
	for _, text := range texts {
		if word := pythonWords[text]; word != "" && n.PythonWords {
			spellings = append(spellings, word)
		}
	}
	return g.Texts(spellings...)
}

func (n *Notation) enclose(value *g.Rule) *g.Rule { return g.Seq(n.Open, value, n.Close) }

// constants matches any one of the values.
func (n *Notation) constants(c *compilation, values ...*node) *g.Rule {
	var texts, scalars []string
	var containers []*g.Rule
	for _, value := range values {
		switch value.Kind {
		case jsontree.String:
			texts = append(texts, value.Text)
		case jsontree.Object, jsontree.Array:
			containers = append(containers, n.container(c, value))
		default:
			scalars = append(scalars, value.Text)
		}
	}
	return g.Alt(n.texts(texts...), n.enclose(g.Alt(append(containers, n.scalars(scalars...))...)))
}

// container matches one given object or array.
func (n *Notation) container(c *compilation, value *node) *g.Rule {
	const memberWork = 8
	c.charge(memberWork * len(value.Items))
	isObject := value.Is(jsontree.Object)
	brackets := n.Array
	if isObject {
		brackets = n.Object
	}
	if len(value.Items) == 0 || c.failed() {
		return brackets.Empty
	}
	members := make([]g.Member, len(value.Items))
	for i, item := range value.Items {
		members[i] = g.Member{Rule: n.Members.constants(c, item), Required: true}
		if isObject {
			members[i].Rule = g.Seq(n.Keys.texts(value.Keys[i]), n.Colon, members[i].Rule)
		}
	}
	if isObject {
		return brackets.enclose(g.Unordered(brackets.Next, members...), false)
	}
	return brackets.enclose(inOrder(brackets.Next, members), false)
}

// inOrder matches all of the members in their order, with the separator between them.
func inOrder(separator *g.Rule, members []g.Member) *g.Rule {
	var items []*g.Rule
	for i, member := range members {
		if i > 0 {
			items = append(items, separator)
		}
		items = append(items, member.Rule)
	}
	return g.Seq(items...)
}

var allCharacters = []rune{0, unicode.MaxRune}
