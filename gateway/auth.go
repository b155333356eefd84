package gateway

import (
	"crypto/sha256"
	"crypto/subtle"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/relay"
)

// apiKey lets everyone in if it is empty.
type apiKey string

func (k apiKey) check(authorization string) error {
	if k == "" {
		return nil
	}
	scheme, given, _ := strings.Cut(authorization, " ")
	// Digests, so that the time taken does not tell the key's length either.
	want, got := sha256.Sum256([]byte(k)), sha256.Sum256([]byte(given))
	if subtle.ConstantTimeCompare(want[:], got[:]) == 1 && strings.EqualFold(scheme, "Bearer") {
		return nil
	}
	return &relay.Error{
		Code: codes.Unauthenticated, Reason: "invalid_api_key",
		Message: "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
	}
}
