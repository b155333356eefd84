package relay

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Error is a failure in a form that every front can put in its own words.
type Error struct {
	Code    codes.Code
	Message string
	// Reason, if set, is a stable name for programs, such as "model_not_found".
	Reason string
	// Field, if set, is the part of the request at fault.
	Field string
}

func (e *Error) Error() string { return e.Message }

// GRPCStatus carries Reason and Field as details.
func (e *Error) GRPCStatus() *status.Status {
	s := status.New(e.Code, e.Message)
	if e.Field == "" {
		return s
	}
	detailed, err := s.WithDetails(&errdetails.BadRequest{FieldViolations: []*errdetails.BadRequest_FieldViolation{
		{Field: e.Field, Reason: e.Reason, Description: e.Message},
	}})
	if err != nil {
		return s
	}
	return detailed
}

// Invalid blames a field of the request. The message follows the field's name.
func Invalid(field, message string) *Error {
	return &Error{Code: codes.InvalidArgument, Field: field, Message: field + " " + message}
}

// AsError gives any failure the form of an Error.
func AsError(err error) *Error {
	if known, ok := errors.AsType[*Error](err); ok {
		return known
	}
	s, ok := status.FromError(err)
	if !ok {
		s = status.FromContextError(err)
	}
	return &Error{Code: s.Code(), Message: s.Message()}
}

// workerError names the stage and the worker of a failed call, unless the request itself was ended.
func workerError(ctx context.Context, stage, worker string, err error) *Error {
	if ctx.Err() != nil {
		return AsError(context.Cause(ctx))
	}
	failure := AsError(err)
	// The worker's own cancellation means that it is stopping.
	if failure.Code == codes.Canceled {
		failure.Code = codes.Unavailable
	}
	if failure.Code != codes.InvalidArgument {
		failure.Message = fmt.Sprintf("%s on %s failed: %s", stage, worker, failure.Message)
	}
	return failure
}
