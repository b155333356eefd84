package remote

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/services/openaiclient"
)

// Error is a server's failure. InvalidArgument blames the request, Unavailable a server that took
// no part, and Internal one that failed under the request.
type Error struct {
	Code    codes.Code
	Message string
	// Status is what the server said, also inside a stream; 0 if it said nothing.
	Status int
}

func (e *Error) Error() string { return e.Message }

// GRPCStatus lets it pass to a gateway as it is.
func (e *Error) GRPCStatus() *status.Status { return status.New(e.Code, e.Message) }

// complaint is an error that comes under HTTP's 200.
type complaint struct {
	Message string
	Code    int
}

func (s *Server) said(ctx context.Context, httpStatus int, words string) error {
	e := &Error{Code: codes.Internal, Status: httpStatus}
	words = s.client.Explain(ctx, errors.New(words))
	e.Message = fmt.Sprintf("%s failed with %d: %s", s.Engine, httpStatus, words)
	switch httpStatus {
	case http.StatusBadRequest, http.StatusUnprocessableEntity, http.StatusRequestEntityTooLarge:
		e.Code, e.Message = codes.InvalidArgument, s.Engine+" refuses the request: "+words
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

func (s *Server) failure(ctx context.Context, route string, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if refusal, ok := errors.AsType[openaiclient.Refusal](err); ok {
		if refusal.Reason == "" || refusal.Status == http.StatusNotFound {
			refusal.Reason = "/" + route + " " + http.StatusText(refusal.Status)
		}
		return s.said(ctx, refusal.Status, refusal.Reason)
	}
	if failed, ok := errors.AsType[*net.OpError](err); ok && failed.Op == "dial" {
		return &Error{Code: codes.Unavailable, Message: fmt.Sprintf("%s cannot be reached: %s", s.Engine, s.client.Explain(ctx, err))}
	}
	return s.broke("its reply to /" + route + " cannot be read: " + s.client.Explain(ctx, err))
}

func (s *Server) broke(how string) error {
	return &Error{Code: codes.Internal, Message: s.Engine + " failed: " + how}
}

func hasStatus(err error, httpStatus int) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Status == httpStatus
}
