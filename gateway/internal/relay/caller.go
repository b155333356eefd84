package relay

import (
	"context"
	"crypto/rand"
	"regexp"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/services/telemetry"
)

// Caller is what a front knows of a request before it reads it.
type Caller struct {
	RequestID string
	Arrived   time.Time
	Link      telemetry.Link
	account   *keys.Account
}

// usableID is safe in headers and logs.
var usableID = regexp.MustCompile(`^[\w.:/+=-]{1,128}$`)

func newID() string { return strings.ToLower(rand.Text()) }

// RequestIDHeader has a request's id, from a client and back to it.
const RequestIDHeader = "x-request-id"

// Identify checks the key, and takes up the client's trace, and its request id if it has a usable one.
// The caller has those also after an error.
func (r *Relay) Identify(header func(name string) string) (Caller, error) {
	c := Caller{RequestID: header(RequestIDHeader), Arrived: time.Now(), Link: telemetry.LinkFrom(header), account: r.Keys.Find(header("authorization"))}
	if !usableID.MatchString(c.RequestID) {
		c.RequestID = newID()
	}
	if c.account == nil {
		return c, &Error{
			Code: codes.Unauthenticated, Reason: "invalid_api_key", RequestID: c.RequestID,
			Message: "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
		}
	}
	return c, nil
}

// IsOperator reports whether it may see every tenant's requests.
func (c Caller) IsOperator() bool { return c.account.Operator }

type callerKey struct{}

// Attach returns a context that the relay's methods take.
func (c Caller) Attach(ctx context.Context) context.Context {
	return context.WithValue(ctx, callerKey{}, c)
}

// CallerOf returns what Attach attached.
func CallerOf(ctx context.Context) Caller {
	c, _ := ctx.Value(callerKey{}).(Caller)
	return c
}
