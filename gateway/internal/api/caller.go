package api

import (
	"context"
	"crypto/rand"
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/admission"
	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/services/telemetry"
)

// RequestIDHeader carries a request's id from the client, and back to the client.
const RequestIDHeader = "x-request-id"

// The headers in which agents name their conversation, the most specific first. A sub-agent of Codex has a thread of its own.
var sessionHeaders = []string{"x-claude-code-session-id", "thread-id", "session-id", SessionHeader}

// SessionHeader is the header for Caller.Session that belongs to no particular client.
const SessionHeader = "x-session-id"

// KeyHeader is where Anthropic's clients send their API key.
const KeyHeader = "x-api-key"

// Caller is what the gateway knows about a request from its headers, before the body is read.
type Caller struct {
	RequestID string
	Arrived   time.Time
	// Session, if set, is the client's own id for its conversation. It stands in for a missing prompt_cache_key.
	Session string
	// Link is the client's trace.
	Link telemetry.TraceContext
	// Account is the API key's. It is nil only if Identify failed.
	Account *keys.Account
	// Permit is set for every request that has a prompt. The front end got it before reading the body, and closes it.
	Permit *admission.Permit
}

// usableID matches the request ids that are safe to repeat in headers and logs.
var usableID = regexp.MustCompile(`^[\w.:/+=-]{1,128}$`)

// NewID returns a random id of 26 lower-case letters and digits.
func NewID() string { return strings.ToLower(rand.Text()) }

// Identify checks a request's API key, and reads its trace and its request id. A missing or unusable id is replaced.
// The Caller has its id and trace even after an error, so that the refusal can be logged.
func Identify(ring *keys.Ring, header func(name string) string) (Caller, error) {
	c := Caller{
		RequestID: header(RequestIDHeader),
		Arrived:   time.Now(),
		Link:      telemetry.TraceContextFrom(header),
		Account:   ring.Find(header("authorization")),
	}
	if key := header(KeyHeader); key != "" && c.Account == nil {
		c.Account = ring.Find("Bearer " + key)
	}
	for _, name := range slices.Backward(sessionHeaders) {
		if id := header(name); id != "" && usableID.MatchString(id) {
			c.Session = id
		}
	}
	if !usableID.MatchString(c.RequestID) {
		c.RequestID = NewID()
	}
	if c.Account == nil {
		return c, &Error{
			Code: codes.Unauthenticated, Reason: invalidKey, RequestID: c.RequestID,
			Message: "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
		}
	}
	return c, nil
}

// IsOperator reports whether the caller may see every tenant's requests.
func (c Caller) IsOperator() bool { return c.Account.Operator }

type callerKey struct{}

// Attach returns a context that carries the caller, as a Backend needs.
func (c Caller) Attach(ctx context.Context) context.Context {
	return context.WithValue(ctx, callerKey{}, c)
}

// CallerOf returns the caller that Attach put into a context.
func CallerOf(ctx context.Context) Caller {
	c, _ := ctx.Value(callerKey{}).(Caller)
	return c
}
