package gateway

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/gateway/internal/observe"
	"github.com/baton/baton/gateway/internal/relay"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

// operator is the OperatorService.
type operator struct {
	batonv1.UnimplementedOperatorServiceServer
	relay *relay.Relay
	ring  *keys.Ring
	// started is when the usage began to be counted.
	started time.Time
	// observer is nil if telemetry is off.
	observer   *observe.Observer
	writeLimit time.Duration
}

func (s operator) GetActivity(ctx context.Context, r *batonv1.GetActivityRequest) (*batonv1.Activity, error) {
	c := begin(ctx)
	class := policy.Class(r.GetClass())
	window := time.Duration(r.GetWindowSeconds()) * time.Second
	if err := s.checkQuery(ctx, class, window); err != nil {
		return nil, c.end(err)
	}
	return s.observer.Activity(s.relay.Canonical(r.GetModel()), class, cmp.Or(window, observe.DefaultWindow)), c.end(nil)
}

func (s operator) ListRequests(ctx context.Context, r *batonv1.ListRequestsRequest) (*batonv1.RequestList, error) {
	c := begin(ctx)
	err := s.checkQuery(ctx, policy.Class(r.GetClass()), time.Duration(r.GetWindowSeconds())*time.Second)
	switch {
	case err != nil:
		return nil, c.end(err)
	case r.GetResult() != "" && !slices.Contains(observe.ResultFilters(), r.GetResult()):
		return nil, c.end(api.Invalid("result", "must be one of "+strings.Join(observe.ResultFilters(), ", ")))
	case r.GetLimit() < 0 || r.GetLimit() > observe.MaxListed:
		return nil, c.end(api.Invalid("limit", fmt.Sprintf("must be 0 to %d", observe.MaxListed)))
	}
	r.Model = s.relay.Canonical(r.GetModel())
	r.Id = strings.TrimSpace(r.GetId())
	return s.observer.Requests(r), c.end(nil)
}

// checkQuery has the checks that every question about past requests must pass.
func (s operator) checkQuery(ctx context.Context, class policy.Class, window time.Duration) error {
	switch {
	case !api.CallerOf(ctx).IsOperator():
		return errNoOperator()
	case s.observer == nil:
		return &api.Error{Code: codes.FailedPrecondition, Message: "the gateway runs with --telemetry off"}
	case class != "" && !slices.Contains(policy.Classes(), class):
		return api.Invalid("class", "must be realtime, interactive or batch")
	case window < 0 || window > observe.LongestWindow:
		return api.Invalid("window_seconds", fmt.Sprintf("must be 0 to %.0f", observe.LongestWindow.Seconds()))
	}
	return nil
}

func (s operator) GetUsage(ctx context.Context, _ *batonv1.GetUsageRequest) (*batonv1.UsageReport, error) {
	c := begin(ctx)
	if !api.CallerOf(ctx).IsOperator() {
		return nil, c.end(errNoOperator())
	}
	return &batonv1.UsageReport{Since: timestamppb.New(s.started), Keys: s.ring.Usage()}, c.end(nil)
}

func errNoOperator() error {
	return &api.Error{
		Code: codes.PermissionDenied, Reason: "not_an_operator",
		Message: "this needs an operator key: the gateway's --operator-key, or one with `operator: true` in its key file",
	}
}

func (s operator) CheckLinks(_ *batonv1.CheckLinksRequest, stream grpc.ServerStreamingServer[batonv1.LinkCheck]) error {
	c := begin(stream.Context())
	if !api.CallerOf(c.ctx).IsOperator() {
		return c.end(errNoOperator())
	}
	return c.end(relay.LinkChecker{Relay: s.relay}.CheckAll(c.ctx, func(result *batonv1.LinkCheck) error {
		c.watchdog.Reset(s.writeLimit)
		defer c.watchdog.Stop()
		return stream.Send(result)
	}))
}
