package formats

import (
	"unicode/utf8"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	g "github.com/baton/baton/services/output/grammar"
	"github.com/baton/baton/services/output/schema"
)

// notationOf returns the notation of a format's arguments, or nil for JSON.
func notationOf(c *batonv1.CallForm) *schema.Notation {
	switch {
	case c.GetTags() != nil:
		return taggedNotation(c.GetTags())
	case c.GetStringQuote() != "":
		return quotedNotation(c.GetStringQuote())
	default:
		return nil
	}
}

// bare is the quoting of a key that has no quotes, and so cannot have the given characters.
func bare(excluded ...rune) *schema.Quoting {
	q := &schema.Quoting{Open: g.Seq(), Close: g.Seq(), Escapes: map[rune]string{'\n': ""}}
	for _, r := range excluded {
		q.Escapes[r] = ""
	}
	return q
}

// quotedNotation is that of CallForm.string_quote.
func quotedNotation(quote string) *schema.Notation {
	quoted := &schema.Quoting{Open: g.Text(quote), Close: g.Text(quote), Terminator: quote}
	n := schema.JSON(quoted)
	n.PythonWords = true
	// White space after a brace or a comma would be part of the key.
	n.Object = schema.Brackets{First: g.Text("{"), Next: g.Text(","), Last: g.Text("}"), Empty: g.Text("{}")}
	quoteStart, _ := utf8.DecodeRuneInString(quote)
	n.Keys = &schema.Notation{Strings: []*schema.Quoting{bare(':', '}', quoteStart), quoted}, Open: n.Open, Close: n.Close}
	return n
}

// taggedNotation is that of CallForm.tags.
func taggedNotation(tags *batonv1.ArgumentTags) *schema.Notation {
	nothing := g.Seq()
	next := patternRule(tags.GetNext())
	keyEndStart, _ := utf8.DecodeRuneInString(keyEnd(tags))
	key := bare(keyEndStart)
	key.KeyEnd = keyEnd(tags)
	keys := &schema.Notation{Strings: []*schema.Quoting{key}, Open: nothing, Close: nothing}

	// An argument's value is a literal between its tags, but a string has no quotes.
	value := *schema.JSONOrPython(terminator(tags))
	value.Open = patternsRule(tags.GetOtherOpens()...)
	value.Close = patternRule(tags.GetClose())
	value.Strings = []*schema.Quoting{{Open: patternRule(tags.GetStringOpen()), Close: value.Close, Terminator: terminator(tags)}}
	if tags.GetItemKey() != "" {
		// The key is the tag's name, so one with a slash could pass for a closing tag.
		key.Escapes['/'] = ""
		// A string with the start of an opening tag could pass for an object.
		value.Strings[0].Terminator = CommonPrefix(terminator(tags), tags.GetNext())
		item := g.Seq(next, g.Text(tags.GetItemKey()))
		value.Object = schema.Brackets{First: next, Next: next, Last: nothing, Empty: nothing}
		value.Array = schema.Brackets{First: item, Next: item, Last: nothing, Empty: nothing}
		value.Keys = keys
		value.Colon = nothing
		value.Members = &value
	}

	return &schema.Notation{
		Open: nothing, Close: nothing, Keys: keys, Colon: nothing, Members: &value,
		Object: schema.Brackets{First: patternRule(tags.GetFirst()), Next: next, Last: nothing, Empty: patternRule(tags.GetEmpty())},
	}
}
