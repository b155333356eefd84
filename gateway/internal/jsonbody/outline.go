package jsonbody

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/baton/baton/gateway/internal/api"
)

// Outline counts a body's values, and fails at the first field that exceeds a limit. It looks only at quotes, commas and brackets,
// because encoding/json takes seconds for the millions of tokens that a body can have. A syntax error is left to the parser.
func Outline(body []byte) (*api.Outline, error) {
	o := outliner{}
	if !bytes.HasPrefix(bytes.TrimSpace(body), []byte("{")) {
		return &o.outline, nil
	}
	for i := 0; i < len(body); i++ {
		var err error
		switch body[i] {
		case '"':
			end := endOfString(body, i)
			o.text(body[i:end])
			i = end - 1
		case '{', '[':
			o.open(body[i] == '[')
		case ',':
			err = o.comma()
		case '}', ']':
			o.close()
		}
		if err != nil {
			return nil, err
		}
	}
	// A body that is cut short still has its last field counted.
	return &o.outline, o.endField()
}

// endOfString returns the position after the string that starts at a quote.
func endOfString(body []byte, start int) int {
	for i := start + 1; ; i++ {
		next := bytes.IndexByte(body[i:], '"')
		if next < 0 {
			return len(body)
		}
		i += next
		backslashes := i - len(bytes.TrimRight(body[:i], `\`))
		if backslashes%2 == 0 {
			return i + 1
		}
	}
}

// outliner is the state of one pass. It counts a value for each comma and each opening bracket, so an empty list counts as one too many.
type outliner struct {
	outline api.Outline
	// depth is 1 between the body's own braces.
	depth int
	field api.FieldOutline
	// named is set once the field's name has been read, and isList if the field's value is a list.
	named, isList bool
	// numbers counts the items of the innermost list, as long as none was a string, a list or an object. It is 0 otherwise.
	numbers int
}

func (o *outliner) text(quoted []byte) {
	o.numbers = 0
	switch {
	case o.depth != 1:
	case !o.named:
		o.named = true
		o.field.Name = fmt.Sprintf("%.40s", unquote(quoted))
	case strings.EqualFold(o.field.Name, "model"):
		o.outline.Model = unquote(quoted)
	}
}

// unquote returns the empty string for a string that is malformed, or too long for a name.
func unquote(quoted []byte) (text string) {
	const longestName = 4 << 10
	if len(quoted) <= longestName {
		_ = json.Unmarshal(quoted, &text)
	}
	return text
}

func (o *outliner) open(isList bool) {
	o.depth++
	o.numbers = 0
	if isList {
		o.numbers = 1
	}
	if o.depth == 2 {
		o.isList = isList
	}
	if o.depth >= 2 {
		o.countValue()
	}
}

func (o *outliner) comma() error {
	if o.depth == 1 {
		return o.endField()
	}
	if o.numbers > 0 {
		o.numbers++
	}
	o.countValue()
	return nil
}

func (o *outliner) countValue() {
	o.field.Values++
	if o.depth == 2 && o.isList {
		o.field.Items++
	}
}

func (o *outliner) close() {
	o.depth--
	o.field.Numbers += o.numbers
	o.field.LongestList = max(o.field.LongestList, o.numbers)
	o.numbers = 0
}

func (o *outliner) endField() error {
	field := o.field
	o.field = api.FieldOutline{}
	o.named = false
	return o.outline.Add(field)
}
