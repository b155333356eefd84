package api

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"regexp"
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

// The reasons that change an error's HTTP status or headers.
const (
	TooLarge = "request_too_large"
	TooSlow  = "request_timeout"
	// TooManyFailures ends a request that may be what crashes the workers.
	TooManyFailures = "too_many_failures"
)

// invalidKey is OpenAI's code for a key that the server does not have.
const invalidKey = "invalid_api_key"

// Error is a failure in a form that every front end can translate for its clients.
type Error struct {
	Code    codes.Code
	Message string
	// Reason, if set, is a stable name for programs, such as "model_not_found".
	Reason string
	// Field, if set, is the part of the request at fault.
	Field string
	// Wait, if set, is how long the client should wait before a retry. The default is one second.
	Wait      time.Duration
	RequestID string
	// SafeMessage, if set, is Message without the words of a fallback endpoint, which may quote the request.
	SafeMessage string
}

func (e *Error) Error() string { return e.Message }

// Redacted returns the message for logs, traces and the record, which must hold nothing of a prompt.
func (e *Error) Redacted() string {
	if e.Code != codes.InvalidArgument && e.Code != codes.NotFound {
		return strings.ToValidUTF8(cmp.Or(e.SafeMessage, e.Message), "?")
	}
	// Only the top-level field is named, because a path into it can hold the client's own JSON keys.
	field, _, _ := strings.Cut(strings.ReplaceAll(e.Field, "[", "."), ".")
	return fmt.Sprintf("%s: %.40s", cmp.Or(e.Reason, "invalid"), cmp.Or(field, "request"))
}

// Rename gives the field at fault the name that it has in a front end's own API.
func (e *Error) Rename(field string) {
	e.Message = strings.Replace(e.Message, e.Field, field, 1)
	e.Field = field
}

var toolField = regexp.MustCompile(`^tools\[(\d+)\]`)

// RenameTool is Rename for a field of a tool, if that is at fault. paths has the place of each of the chat's tools in the client's body.
func (e *Error) RenameTool(paths []string) {
	match := toolField.FindStringSubmatch(e.Field)
	if match == nil {
		return
	}
	if index, err := strconv.Atoi(match[1]); err == nil && index < len(paths) {
		e.Rename(paths[index] + strings.TrimPrefix(e.Field, match[0]))
	}
}

// retryAfter returns whole seconds, or 0 if waiting would not help.
func (e *Error) retryAfter() time.Duration {
	if e.Code != codes.ResourceExhausted && e.Code != codes.Unavailable || e.Reason == TooLarge {
		return 0
	}
	return max(time.Second, (e.Wait + time.Second - 1).Truncate(time.Second))
}

// GRPCStatus lets gRPC send the error. The fields besides Code and Message travel as the status's details.
func (e *Error) GRPCStatus() *status.Status {
	var details []protoadapt.MessageV1
	if e.Reason != "" {
		details = append(details, &errdetails.ErrorInfo{Reason: e.Reason, Domain: "baton"})
	}
	if e.Field != "" {
		violation := &errdetails.BadRequest_FieldViolation{Field: e.Field, Reason: e.Reason}
		details = append(details, &errdetails.BadRequest{FieldViolations: []*errdetails.BadRequest_FieldViolation{violation}})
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

// HTTPStatus returns the error's HTTP status, and sets the headers that belong to that status.
func (e *Error) HTTPStatus(header http.Header) int {
	if wait := e.retryAfter(); wait > 0 {
		header.Set("Retry-After", strconv.Itoa(int(wait.Seconds())))
	}
	if e.Code == codes.Unauthenticated {
		header.Set("WWW-Authenticate", "Bearer")
	}
	switch e.Reason {
	case TooManyFailures:
		// OpenAI's SDKs would otherwise send the request again, to the workers that are left.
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

// ErrInterleavedCalls ends a request on a front end whose API has one tool call after the other.
var ErrInterleavedCalls = &Error{
	Code: codes.Internal, Message: "the fallback endpoint went back to a tool call that had ended; use /v1/chat/completions with it",
}

// Invalid refuses a field of the request. The message continues a sentence that starts with the field's name.
func Invalid(field, message string) *Error {
	return &Error{Code: codes.InvalidArgument, Field: field, Message: field + " " + message}
}

// Unsupported refuses a field whose meaning cannot be honoured.
func Unsupported(field, advice string) *Error {
	err := Invalid(field, "is not supported; "+advice)
	err.Reason = "unsupported_parameter"
	return err
}

// TooMany refuses a list for its length.
func TooMany(field string, limit int) *Error {
	return Invalid(field, fmt.Sprintf("may have %d items at most", limit))
}

// AsError converts any error. The result is always a new value, so the caller may change it.
func AsError(err error) *Error {
	if known, ok := errors.AsType[*Error](err); ok {
		return new(*known)
	}
	if limit, ok := errors.AsType[*keys.LimitError](err); ok {
		return &Error{Code: codes.ResourceExhausted, Reason: "rate_limit_exceeded", Message: limit.Error(), Wait: limit.Wait}
	}
	if errors.Is(err, keys.ErrRevoked) {
		return &Error{Code: codes.Unauthenticated, Reason: invalidKey, Message: err.Error()}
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
