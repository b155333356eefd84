package relay

import (
	"context"
	"crypto/rand"
	"regexp"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/keys"
)

// Caller is what a front knows of a request before it reads it.
type Caller struct {
	RequestID string
	Arrived   time.Time
	account   *keys.Account
}

// usableID is safe in headers and logs.
var usableID = regexp.MustCompile(`^[\w.:/+=-]{1,128}$`)

func newID() string { return strings.ToLower(rand.Text()) }

// Identify checks the key, and takes up the client's request id if it has a usable one.
// The caller has its id also after an error.
func (r *Relay) Identify(authorization, requestID string) (Caller, error) {
	c := Caller{RequestID: requestID, Arrived: time.Now(), account: r.Keys.Find(authorization)}
	if !usableID.MatchString(requestID) {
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
