package engineclient

import (
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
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

func hasStatus(err error, httpStatus int) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Status == httpStatus
}
