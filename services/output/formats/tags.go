package formats

import (
	"slices"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/jsontree"
	"github.com/baton/baton/services/output/schema"
)

// tagReader emits arguments that have tags of their own as one JSON object. Each of its methods returns a state.
type tagReader struct {
	*scanner
	tags *batonv1.ArgumentTags
}

// container is an object or an array that is being read.
type container struct {
	types   schema.Types
	isArray bool
	// count is how many members it has had.
	count int
	// endings are the branches for what can follow its last member.
	endings []branch
}

// keyEnd returns the text by which the end of a key is recognized.
func keyEnd(tags *batonv1.ArgumentTags) string {
	end := tags.GetStringOpen()
	for _, open := range tags.GetOtherOpens() {
		end = CommonPrefix(end, open)
	}
	return end
}

// terminator returns the text by which the end of a string is recognized.
func terminator(tags *batonv1.ArgumentTags) string { return firstLiteral(tags.GetClose()) }

// arguments reads the arguments of one call, up to one of the endings.
func (r tagReader) arguments(types schema.Types, endings []branch) state {
	c := &container{types: types}
	var start []branch
	for _, ending := range endings {
		closing := r.emitting("}", ending.then)
		c.endings = append(c.endings, branch{ending.marker, closing})
		start = append(start, branch{r.tags.GetEmpty() + ending.marker, closing})
	}
	start = append(start, branch{r.tags.GetFirst(), r.member(c)})
	return r.emitting("{", r.chooseAfterSpace(start...))
}

// member reads a key and its value, and goes on to the container's next member or its end.
func (r tagReader) member(c *container) state {
	return func() bool {
		key, _, found := strings.Cut(r.pending, keyEnd(r.tags))
		if !found {
			return false
		}
		if c.count > 0 {
			r.emit(Arguments, ", ")
		}
		var types schema.Types
		if c.isArray {
			types = c.types.Item(c.count)
		} else {
			types = c.types.Property(key)
			r.emit(Arguments, jsontree.Quote(key)+": ")
		}
		c.count++
		following := slices.Concat(c.endings, []branch{{r.tags.GetNext(), r.member(c)}})
		return r.switchTo(r.value(types, r.chooseAfterSpace(following...)), r.pending[len(key):])
	}
}

// value reads a value with both of its tags.
func (r tagReader) value(types schema.Types, then state) state {
	opens := []branch{{r.tags.GetStringOpen(), r.text(then)}}
	if slices.Contains(r.tags.GetOtherOpens(), r.tags.GetStringOpen()) {
		opens[0].then = r.unmarked(types, then)
	}
	for _, open := range r.tags.GetOtherOpens() {
		opens = append(opens, branch{open, r.literal(then)})
	}
	return func() bool { return r.choose(r.discard, opens...) }
}

// text reads a string and its closing tag.
func (r tagReader) text(then state) state {
	end := terminator(r.tags)
	return r.rawString(end, r.skipPast(strings.TrimPrefix(r.tags.GetClose(), end), then))
}

// literal reads a value that is not a string, and its closing tag.
func (r tagReader) literal(then state) state {
	return readLiteral(r.scanner, "", r.chooseAfterSpace(branch{r.tags.GetClose(), then}))
}

// unmarked reads a value whose opening tag does not tell its type, and its closing tag.
func (r tagReader) unmarked(types schema.Types, then state) state {
	plain := r.literal(then)
	if types.Allows(jsontree.String) {
		plain = r.textOrLiteral(types, then)
	}
	if r.tags.GetItemKey() == "" {
		return plain
	}
	branches := []branch{{r.tags.GetClose(), r.emitting(emptyValue(types), then)}}
	if types.Allows(jsontree.Object) || types.Allows(jsontree.Array) {
		branches = append(branches, branch{r.tags.GetNext(), r.nested(types, then)})
	}
	return func() bool { return r.choose(plain, branches...) }
}

// emptyValue returns what a pair of tags with nothing between them stands for.
func emptyValue(types schema.Types) string {
	switch {
	case types.Allows(jsontree.String):
		return `""`
	case types.Allows(jsontree.Array):
		return "[]"
	case types.Allows(jsontree.Object):
		return "{}"
	default:
		return "null"
	}
}

// nested reads an object or an array whose members have tags, from its first key on.
func (r tagReader) nested(types schema.Types, then state) state {
	return func() bool {
		key, _, found := strings.Cut(r.pending, keyEnd(r.tags))
		if !found {
			return false
		}
		c := &container{types: types, isArray: key == r.tags.GetItemKey() && types.Allows(jsontree.Array)}
		open, end := "{", "}"
		if c.isArray {
			open, end = "[", "]"
		}
		c.endings = []branch{{r.tags.GetClose(), r.emitting(end, then)}}
		return r.switchTo(r.emitting(open, r.member(c)), r.pending)
	}
}

// textOrLiteral reads a value that may be a string. It is one unless it spells a valid value of another type,
// so its text is held back only for as long as it could.
func (r tagReader) textOrLiteral(types schema.Types, then state) state {
	// searched keeps a long value from being searched again from its start for each token.
	searched := 0
	return func() bool {
		end := terminator(r.tags)
		length := strings.Index(r.pending[searched:], end)
		if length >= 0 && isLiteral(r.pending[:searched+length], types) {
			return r.switchTo(r.literal(then), r.pending)
		}
		if length < 0 && !r.last && mayBeLiteral(r.pending, end, types) {
			searched = max(0, len(r.pending)-len(end))
			return false
		}
		return r.switchTo(r.text(then), r.pending)
	}
}

// mayBeLiteral reports whether text could become a value that is not a string, followed by the text end.
func mayBeLiteral(text, end string, types schema.Types) bool {
	switch {
	case text == "":
		return true
	case text[0] == '{':
		return types.Allows(jsontree.Object)
	case text[0] == '[':
		return types.Allows(jsontree.Array)
	}
	afterScalar := strings.TrimLeft(text, scalarCharacters)
	allowsScalar := types.Allows(jsontree.Number) || types.Allows(jsontree.Boolean) || types.Allows(jsontree.Null)
	return allowsScalar && len(afterScalar) < len(text) && strings.HasPrefix(end, afterScalar)
}

// isLiteral reports whether text is one whole valid value, other than a string.
func isLiteral(text string, types schema.Types) bool {
	if text == "" || !mayBeLiteral(text, "", types) {
		return false
	}
	s := new(scanner)
	ended := false
	s.state = readLiteral(s, "", func() bool {
		ended = s.pending == ""
		return false
	})
	parts := s.scan(text, true)
	if !ended {
		return false
	}
	value, err := jsontree.Parse(parts[0].Text)
	return err == nil && types.Accepts(value)
}
