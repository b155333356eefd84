// Package jsonbody has what the front ends over HTTP share: the reading of a request's JSON with errors that name the field at fault,
// the fields that none of them can honour, and the sampling parameters that all of them take.
package jsonbody

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/api"
)

// InMemory returns a request body that has already been read. It lets go of the data once that has been read from it in turn,
// since the request may last much longer.
func InMemory(data []byte) io.ReadCloser { return &memoryBody{data} }

type memoryBody struct{ rest []byte }

func (b *memoryBody) Read(p []byte) (int, error) {
	n := copy(p, b.rest)
	b.rest = b.rest[n:]
	if len(b.rest) > 0 {
		return n, nil
	}
	b.rest = nil
	return n, io.EOF
}

func (b *memoryBody) Close() error { return nil }

// Read reads a request's body into a struct. Before it spends memory on that, it has check look at the top-level fields.
func Read[Body any](from io.Reader, into *Body, check func(Fields) error) error {
	data, err := io.ReadAll(from)
	if err != nil {
		return err
	}
	var fields Fields
	if err := json.Unmarshal(data, &fields); err != nil {
		reason := ""
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			reason = fmt.Sprintf(": %v, at byte %d", syntax, syntax.Offset)
		}
		return &api.Error{Code: codes.InvalidArgument, Message: "the body is not a JSON object" + reason}
	}
	if err := check(fields); err != nil {
		return err
	}
	return Decode(data, "", into)
}

// embeddedStruct matches a Go struct's name in the path of an error. The client's JSON does not have that level.
var embeddedStruct = regexp.MustCompile(`\b([a-z]*[A-Z]\w*|body)\.`)

// Decode reads a value that has the given path in the body.
func Decode[T any](value json.RawMessage, path string, into *T) error {
	err := json.Unmarshal(value, into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		field := strings.Trim(path+"."+embeddedStruct.ReplaceAllString(wrong.Field, ""), ".")
		return api.Invalid(field, fmt.Sprintf("cannot be a JSON %.60s", wrong.Value))
	}
	return err
}

// Fields are the members of a JSON object.
type Fields map[string]json.RawMessage

// CheckLength counts a list's items before memory is spent on them. A value that is not a list is left to the full parse.
func CheckLength(list json.RawMessage, path string, limit int) error {
	var items []struct{}
	_ = json.Unmarshal(list, &items)
	if len(items) > limit {
		return api.TooMany(path, limit)
	}
	return nil
}

// CheckChatLengths is CheckLength for the lists messages and tools.
func (fields Fields) CheckChatLengths() error {
	return cmp.Or(CheckLength(fields["messages"], "messages", api.MaxMessages), CheckLength(fields["tools"], "tools", api.MaxTools))
}

// TextOrList reads a value that is absent, a string, or a list of at most limit items. fromText makes an item of a string.
func TextOrList[Item any](value json.RawMessage, path string, limit int, fromText func(string) Item) (items []Item, err error) {
	if Absent(value) {
		return nil, nil
	}
	if value[0] == '"' {
		var text string
		err := json.Unmarshal(value, &text)
		return []Item{fromText(text)}, err
	}
	if err := CheckLength(value, path, limit); err != nil {
		return nil, err
	}
	err = Decode(value, path, &items)
	return items, err
}

// Absent reports whether a field is missing or null.
func Absent(value json.RawMessage) bool { return len(value) == 0 || string(value) == "null" }

// Text returns JSON as a string that protobuf accepts, which must be valid UTF-8.
func Text(value json.RawMessage) string {
	if Absent(value) {
		return ""
	}
	return strings.ToValidUTF8(string(value), "\ufffd")
}

// Respond writes a whole reply.
func Respond[Reply any](w http.ResponseWriter, status int, reply Reply) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	// If the write fails, the client is gone.
	_ = json.NewEncoder(w).Encode(reply)
}
