package route

import (
	"testing"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit/scenario"
)

func TestAFloodDelaysOnlyItsOwnTenantAndClassInThePrediction(t *testing.T) {
	flooder := &batonv1.Tenant{Id: 1}
	view := fleetOf(scenario.Parse("fleet"), []scenario.Line{scenario.Parse("d0 slots=16 streams=16")})
	c := view.Decoders[0]
	c.Load.Waiting = 200
	interactive := int32(policy.Interactive.Proto())
	c.Work.Pending = []*batonv1.Pending{{Seconds: 20, Due: -5, Tenant: flooder.GetId(), Class: interactive}}
	c.Work.Tenants = []*batonv1.TenantLoad{{Tenant: flooder, Class: interactive, Sequences: 216, KvTokens: 216_000}}
	for _, want := range []struct {
		line   string
		tenant *batonv1.Tenant
		inTime bool
	}{
		{"a100", flooder, false},
		{"a100", &batonv1.Tenant{Id: 2}, true},
		{"a100 class=realtime", flooder, true},
	} {
		request := requestOf(scenario.Parse(want.line), 0)
		request.Tenant = want.tenant
		if ttft := Route(ByCost, Never, view, request).TTFT; (ttft <= request.TTFTLeft) != want.inTime {
			t.Errorf("%s of tenant %d is predicted to take %.3f s", want.line, want.tenant.GetId(), ttft)
		}
	}
}
