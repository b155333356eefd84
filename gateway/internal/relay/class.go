package relay

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
)

const objectiveMissed = "objective_missed"

// classOf also knows the names that OpenAI's and Anthropic's clients send. It is empty for no choice.
func classOf(tier string) (class policy.Class, known bool) {
	switch strings.ToLower(tier) {
	case "", "auto", "default", "standard_only":
		return "", true
	case "realtime", "priority":
		return policy.Realtime, true
	case "interactive", "scale":
		return policy.Interactive, true
	case "batch", "flex":
		return policy.Batch, true
	default:
		return "", false
	}
}

// settleClass gives a request the class that it asks for, as far as its key's allows.
func (a *admitted) settleClass() {
	most := a.caller.account.Class
	asked, known := classOf(a.ServiceTier)
	a.history.class = cmp.Or(asked, most, a.relay.DefaultClass, policy.Interactive)
	switch {
	case !known:
		a.history.warn("service_tier %.40q is not realtime, interactive or batch, so the class is %s", a.ServiceTier, a.history.class)
	case a.history.class.Proto() < most.Proto():
		a.history.class = most
		a.history.warn("the key allows no class above %s", most)
	}
	a.objective = a.relay.Objectives.Of(a.history.class)
}

func (a *admitted) ttftLeft() time.Duration { return a.objective.TTFT - time.Since(a.caller.Arrived) }

// due is when the next token should come. After the first, that is by the ITL objective.
func (g *generation) due() time.Duration {
	if g.timeline.begun() {
		return cmp.Or(g.objective.ITL, g.objective.TTFT)
	}
	return g.ttftLeft()
}

func (g *generation) urgency() *batonv1.Urgency {
	return &batonv1.Urgency{Class: g.history.class.Proto(), TtftLeft: durationpb.New(g.due()), Itl: durationpb.New(g.objective.ITL), Ticket: g.ticket}
}

// checkObjective fails if the operator wants no request served whose first token is so far off.
func (a *admitted) checkObjective(ttft time.Duration) error {
	if late := ttft - a.ttftLeft(); late > 0 && cmp.Or(a.objective.OnMiss, policy.Serve) != policy.Serve {
		return &Error{Code: codes.ResourceExhausted, Reason: objectiveMissed, Message: fmt.Sprintf(
			"the first token could take %s, and the %s class allows %s; retry later, shorten the prompt, or choose a lower service_tier",
			(a.objective.TTFT + late).Round(time.Millisecond), a.history.class, a.objective.TTFT)}
	}
	return nil
}

func missesObjective(err error) bool {
	known, ok := errors.AsType[*Error](err)
	return ok && known.Reason == objectiveMissed
}
