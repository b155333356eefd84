package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/gateway/internal/keys"
)

// The reasons whose HTTP status no gRPC code maps to.
const (
	TooLarge = "request_too_large"
	TooSlow  = "request_timeout"
)

// Error is a failure in a form that every front can put in its own words.
type Error struct {
	Code    codes.Code
	Message string
	// Reason, if set, is a stable name for programs, such as "model_not_found".
	Reason string
	// Field, if set, is the part of the request at fault.
	Field string
	// Wait, if set, is how long a retry should wait, in place of a second.
	Wait      time.Duration
	RequestID string
	// Unquoted, if set, is the message without another server's words, which may quote the request.
	Unquoted string
}

func (e *Error) Error() string { return e.Message }

// withoutText is the message for logs and traces, which must have nothing of a prompt.
func (e *Error) withoutText() string {
	if e.Code != codes.InvalidArgument && e.Code != codes.NotFound {
		return strings.ToValidUTF8(cmp.Or(e.Unquoted, e.Message), "?")
	}
	// Only the field's own name, since a path into it can hold a client's keys.
	field, _, _ := strings.Cut(strings.ReplaceAll(e.Field, "[", "."), ".")
	return fmt.Sprintf("%s: %.40s", cmp.Or(e.Reason, "invalid"), cmp.Or(field, "request"))
}

// retryAfter is 0 if waiting would not help.
func (e *Error) retryAfter() time.Duration {
	if e.Code != codes.ResourceExhausted && e.Code != codes.Unavailable {
		return 0
	}
	return max(time.Second, (e.Wait + time.Second - 1).Truncate(time.Second))
}

// GRPCStatus carries the other fields as details.
func (e *Error) GRPCStatus() *status.Status {
	var details []protoadapt.MessageV1
	if e.Reason != "" {
		details = append(details, &errdetails.ErrorInfo{Reason: e.Reason, Domain: "baton"})
	}
	if e.Field != "" {
		details = append(details, &errdetails.BadRequest{FieldViolations: []*errdetails.BadRequest_FieldViolation{{Field: e.Field, Reason: e.Reason}}})
	}
	if wait := e.retryAfter(); wait > 0 {
		details = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(wait)})
	}
	if e.RequestID != "" {
		details = append(details, &errdetails.RequestInfo{RequestId: e.RequestID})
	}
	s := status.New(e.Code, e.Message)
	if detailed, err := s.WithDetails(details...); err == nil {
		return detailed
	}
	return s
}

// HTTPStatus also sets the headers that go with it.
func (e *Error) HTTPStatus(header http.Header) int {
	if wait := e.retryAfter(); wait > 0 {
		header.Set("Retry-After", strconv.Itoa(int(wait.Seconds())))
	}
	if e.Code == codes.Unauthenticated {
		header.Set("WWW-Authenticate", "Bearer")
	}
	switch e.Reason {
	case tooManyFailures:
		// OpenAI's SDKs would send it again, to the workers that are left.
		header.Set("X-Should-Retry", "false")
		return http.StatusInternalServerError
	case TooLarge:
		return http.StatusRequestEntityTooLarge
	case TooSlow:
		return http.StatusRequestTimeout
	default:
		return runtime.HTTPStatusFromCode(e.Code)
	}
}

// Invalid blames a field of the request. The message follows the field's name.
func Invalid(field, message string) *Error {
	return &Error{Code: codes.InvalidArgument, Field: field, Message: field + " " + message}
}

// Unsupported refuses a field whose meaning cannot be honoured.
func Unsupported(field, advice string) *Error {
	err := Invalid(field, "is not supported; "+advice)
	err.Reason = "unsupported_parameter"
	return err
}

// AsError returns a new Error for any failure.
func AsError(err error) *Error {
	if known, ok := errors.AsType[*Error](err); ok {
		return new(*known)
	}
	if limit, ok := errors.AsType[*keys.LimitError](err); ok {
		return &Error{Code: codes.ResourceExhausted, Reason: "rate_limit_exceeded", Message: limit.Error(), Wait: limit.Wait}
	}
	s, ok := status.FromError(err)
	if !ok {
		s = status.FromContextError(err)
	}
	e := &Error{Code: s.Code(), Message: s.Message()}
	for _, detail := range s.Details() {
		switch detail := detail.(type) {
		case *errdetails.ErrorInfo:
			e.Reason = detail.GetReason()
		case *errdetails.RetryInfo:
			e.Wait = detail.GetRetryDelay().AsDuration()
		}
	}
	return e
}

// workerError names the stage and the worker of a failed call, unless the request itself was ended.
func workerError(ctx context.Context, stage, worker string, err error) *Error {
	// The worker's copy of a deadline can pass a moment before this one is noticed.
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= 0 {
		<-ctx.Done()
	}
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
