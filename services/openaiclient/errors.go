package openaiclient

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
)

// maxErrorBytes bounds how much of an error's body is read.
const maxErrorBytes = 4 << 20

// StatusError is a reply with a status other than 200.
type StatusError struct {
	Status int
	// Message is the server's own explanation, or empty if it gave none. It may quote the request or the key.
	Message string

	summary string
}

func (e *StatusError) Error() string { return e.summary }

// InlineError is an error that a server reports under status 200: as an event of a stream, or as the body of a reply.
type InlineError struct {
	// Status is the HTTP status that vLLM and SGLang put into the error's code. It is 0 if the code is not a number.
	Status int
	// Message is the server's own explanation, or empty if it gave none. It may quote the request or the key.
	Message string

	object string
}

func (e *InlineError) Error() string { return "the stream failed: " + e.object }

// StatusOf returns the status of a [*StatusError], and 0 for any other error.
func StatusOf(err error) int {
	if refused, ok := errors.AsType[*StatusError](err); ok {
		return refused.Status
	}
	return 0
}

// IsUnreachable reports whether a call failed while connecting, so that the server saw nothing of it.
func IsUnreachable(err error) bool {
	failed, ok := errors.AsType[*net.OpError](err)
	return ok && failed.Op == "dial"
}

func readStatusError(route string, response *http.Response) *StatusError {
	var body struct {
		Error   json.RawMessage // OpenAI's form
		Message string          // SGLang's form
		Detail  string          // FastAPI's form
	}
	// If the body has none of these forms, the status alone describes the error.
	_ = json.NewDecoder(io.LimitReader(response.Body, maxErrorBytes)).Decode(&body)
	message, _ := parseErrorObject(body.Error)
	message = cmp.Or(message, body.Message)

	// Below 429, FastAPI's detail is a bare "Not Found" or the like. The URL is then the likely cause, so the summary names it.
	explanation := cmp.Or(message, "check --url")
	if response.StatusCode >= http.StatusTooManyRequests {
		explanation = cmp.Or(message, body.Detail)
	}
	return &StatusError{
		Status:  response.StatusCode,
		Message: cmp.Or(message, body.Detail),
		summary: strings.TrimSuffix(fmt.Sprintf("%s answered %s: %s", route, response.Status, explanation), ": "),
	}
}

// parseErrorObject reads the value of an "error" field, which is an object at most servers and a string at some.
func parseErrorObject(value json.RawMessage) (message string, status int) {
	if json.Unmarshal(value, &message) == nil {
		return message, 0
	}
	var object struct {
		Message string
		Code    int
	}
	// Unmarshal skips a field of another type, such as OpenAI's code, which is a word, and still fills the other field.
	_ = json.Unmarshal(value, &object)
	return object.Message, object.Code
}

// decode unmarshals an event or a reply that came with status 200, unless the server reports an error in it.
func decode[T any](data []byte, into *T) error {
	// The search spares nearly every chunk a second pass of the JSON decoder.
	if bytes.Contains(data, []byte(`"error"`)) {
		var body struct{ Error json.RawMessage }
		if json.Unmarshal(data, &body) == nil && isSet(body.Error) {
			message, status := parseErrorObject(body.Error)
			return &InlineError{Status: status, Message: message, object: string(body.Error)}
		}
	}
	if err := json.Unmarshal(data, into); err != nil {
		return fmt.Errorf("the server's JSON is not OpenAI's: %w", err)
	}
	return nil
}

func isSet(value json.RawMessage) bool { return len(value) > 0 && string(value) != "null" }
