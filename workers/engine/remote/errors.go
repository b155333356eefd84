package remote

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/services/openaiclient"
)

// Error is a failed call to a server. Its Code says who is at fault: InvalidArgument blames the request, Unavailable means
// that the server never took the request, and Internal that the server failed while it worked on the request.
type Error struct {
	Code    codes.Code
	Message string
	// Status is the HTTP status that the server gave, in its reply or inside a stream. It is 0 if the server gave none.
	Status int
}

func (e *Error) Error() string { return e.Message }

// GRPCStatus lets a worker return the error to a gateway unchanged.
func (e *Error) GRPCStatus() *status.Status { return status.New(e.Code, e.Message) }

// classify turns an error of the HTTP client into an *Error, or into the cause of ctx if ctx ended the call.
func (s *Server) classify(ctx context.Context, route string, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if inline, ok := errors.AsType[*openaiclient.InlineError](err); ok {
		return s.statusError(inline.Status, inline.Message)
	}
	if refused, ok := errors.AsType[*openaiclient.StatusError](err); ok {
		message := refused.Message
		if message == "" || refused.Status == http.StatusNotFound {
			message = "/" + route + " " + http.StatusText(refused.Status)
		}
		return s.statusError(refused.Status, message)
	}
	if openaiclient.IsUnreachable(err) {
		return &Error{Code: codes.Unavailable, Message: fmt.Sprintf("%s cannot be reached: %s", s.Engine, s.client.Explain(ctx, err))}
	}
	return s.protocolError("its reply to /" + route + " cannot be read: " + s.client.Explain(ctx, err))
}

// statusError is for a failure that the server reported itself.
func (s *Server) statusError(httpStatus int, message string) error {
	message = s.client.Redact(message)
	e := &Error{Code: codes.Internal, Status: httpStatus, Message: fmt.Sprintf("%s failed with %d: %s", s.Engine, httpStatus, message)}
	switch httpStatus {
	case http.StatusBadRequest, http.StatusUnprocessableEntity, http.StatusRequestEntityTooLarge:
		e.Code = codes.InvalidArgument
		e.Message = s.Engine + " refuses the request: " + message
	case http.StatusUnauthorized, http.StatusForbidden:
		e.Message += "; check --engine-key"
	case http.StatusNotFound:
		e.Message += "; check --engine and --engine-url"
	case http.StatusTooManyRequests:
		e.Code = codes.ResourceExhausted
	case http.StatusBadGateway, http.StatusServiceUnavailable:
		e.Code = codes.Unavailable
	}
	return e
}

// protocolError is for a reply that breaks the server's own protocol.
func (s *Server) protocolError(problem string) error {
	return &Error{Code: codes.Internal, Message: s.Engine + " failed: " + problem}
}

// endedEarly is for a stream that ended without a finish reason.
func (s *Server) endedEarly() error { return s.protocolError("its stream ended before the answer did") }

func hasStatus(err error, httpStatus int) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Status == httpStatus
}
