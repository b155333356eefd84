package route

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/services/testkit/scenario"
)

// TestScenarios routes requests over the workers that the latest fleet command describes.
func TestScenarios(t *testing.T) {
	scenario.Run(t, func() map[string]scenario.Command {
		var view View
		return map[string]scenario.Command{
			"fleet": func(args scenario.Line, lines []scenario.Line) string {
				view = fleetOf(args, lines)
				return ""
			},
			"route":  func(args scenario.Line, lines []scenario.Line) string { return routeAll(view, args, lines) },
			"move":   func(args scenario.Line, _ []scenario.Line) string { return moveBack(view, args) },
			"spread": func(args scenario.Line, _ []scenario.Line) string { return spread(view, args) },
		}
	})
}

// fleetOf makes a worker of each line. One whose name begins with p is a prefill worker.
// With the argument elastic, all can be lent, and prefilling=N says what percentage of a worker's time its prompts ask for.
func fleetOf(args scenario.Line, lines []scenario.Line) View {
	view := View{PeerGateways: args.Int("gateways", 0)}
	for _, f := range lines {
		streams := f.Int("streams", 0)
		costs := proto.CloneOf(testkit.DeviceCosts[cmp.Or(f.Text("device"), args.Text("device"), "gpu")])
		costs.LinkToken = cmp.Or(f.Duration("link").Seconds(), costs.GetLinkToken())
		c := &Candidate{
			Worker: &batonv1.Worker{
				Id: f.Name, Address: f.Name, Model: "m", Costs: costs, Fingerprint: &batonv1.Fingerprint{Weights: f.Text("weights")},
				Incarnation: f.Name, Role: roles.Decode, Partner: f.Text("partner"), Elastic: args.Has("elastic") && !f.Has("fixed"),
				Capacity: &batonv1.Capacity{
					ContextTokens: int32(f.Int("context", 1<<17)), KvTokens: int32(f.Int("space", 400_000)), Slots: int32(f.Int("slots", 128)),
					BatchTokens: 2048, StoreBytes: 1, LocalChunkTokens: int32(f.Int("chunk", 0)),
				},
				Load: &batonv1.Load{Running: int32(streams), ReservedKvTokens: int32(1000 * streams)},
			},
			Work:  &batonv1.Work{Streams: int32(streams), ContextTokens: int64(1000 * streams), Itl: 0.1},
			Cache: new(kvtransfer.Index),
		}
		c.Work.PrefillDemand = float32(f.Int("prefilling", 0)) / 100
		c.Work.AwaitedTokens = int64(f.Int("awaited", 0))
		if f.Class() == policy.Batch {
			c.Work.Itl = 0
			c.Work.BatchSlots = int32(streams)
			c.Work.BatchKvTokens = int64(1000 * streams)
		}
		if backlog := f.Duration("backlog").Seconds(); backlog > 0 {
			c.Work.Pending = []*batonv1.Pending{{Seconds: float32(backlog), Due: float32(f.Duration("due").Seconds())}}
		}
		if f.Has("throttled") {
			c.Gpus = []*batonv1.GPU{{Throttled: new(true)}}
		}
		if f.Has("has") {
			tokens := scenario.Tokens(f.Text("has"))
			report := new(batonv1.CacheReport)
			for _, block := range kvtransfer.NewChain(c.GetFingerprint(), "", tokens).Blocks(f.Int("from", 0), len(tokens)) {
				report.Added = append(report.Added, block.Hint())
			}
			c.Cache.Apply(report)
		}
		if c.GetId()[0] == 'p' {
			c.Role = roles.Prefill
			view.Prefillers = append(view.Prefillers, c)
		} else {
			view.Decoders = append(view.Decoders, c)
		}
	}
	return view
}

func requestOf(f scenario.Line, seed int) Request {
	tokens := scenario.Tokens(f.Name)
	objective := policy.Objectives{}.Of(f.Class())
	return Request{
		Tokens: len(tokens), MaxTokens: 200, Class: f.Class(), TTFTLeft: objective.TTFT.Seconds(),
		ITL:  cmp.Or(f.Duration("itl"), objective.ITL).Seconds(),
		Seed: uint64(f.Int("key", seed)), Sticky: f.Has("key"),
		Chain: func(model *batonv1.Fingerprint) kvtransfer.Chain {
			return kvtransfer.NewChain(model, "", tokens[:len(tokens)-1])
		},
	}
}

func (p Plan) path() string {
	if p.Prefill.Candidate == nil {
		return p.Decode.GetId()
	}
	return p.Prefill.GetId() + ">" + p.Decode.GetId()
}

// routeAll routes a burst through one gateway, before any worker has reported it.
func routeAll(view View, args scenario.Line, lines []scenario.Line) string {
	var out strings.Builder
	for i, f := range lines {
		view.Turn = i
		router, split := Router(args.Text("router")), Split(cmp.Or(args.Text("split"), string(Auto)))
		request := requestOf(f, i)
		offered := view
		if Elastic.Lends(router, split) {
			offered = view.Lend(request.Tokens + request.MaxTokens)
		}
		plan := Route(router, split, offered, request)
		fmt.Fprintf(&out, "%s: %s in %.0f ms", f.Name, plan.path(), 1000*plan.TTFT)
		for _, a := range []Assignment{plan.Prefill, plan.Decode} {
			for _, source := range a.Sources {
				fmt.Fprintf(&out, ", up to %d from %s", source.GetEnd(), source.GetAddress())
			}
			if a.Candidate != nil {
				a.Unreported = append(a.Unreported, a.InFlightLoad)
				defer func() { a.Unreported = nil }()
			}
		}
		if args.Has("why") {
			fmt.Fprintf(&out, " (%s)", plan.Reason)
		}
		if plan.Obstacle != nil {
			fmt.Fprintf(&out, " (%v)", plan.Obstacle)
		}
		out.WriteString("\n")
	}
	return out.String()
}

// moveBack says where a stream goes from the named worker, or else from the first prefill worker.
func moveBack(view View, args scenario.Line) string {
	stream := Request{Tokens: 1000, MaxTokens: args.Int("left", 200), Class: policy.Interactive, ITL: 0.1}
	stream.ITL = cmp.Or(args.Duration("itl").Seconds(), stream.ITL)
	if to := MoveBack(view.Lend(0), cmp.Or(args.Text("from"), view.Prefillers[0].GetId()), stream); to != nil {
		return "to " + to.GetId() + "\n"
	}
	return "it stays\n"
}

// spread has many gateways each route one request from the same reports.
func spread(view View, args scenario.Line) string {
	counts := map[string]int{}
	args.Name = args.Text("prompt")
	for seed := range 100 {
		plan := Route(ByCost, Split(cmp.Or(args.Text("split"), string(Auto))), view, requestOf(args, seed))
		counts[plan.Decode.GetId()]++
		if plan.Prefill.Candidate != nil {
			counts[plan.Prefill.GetId()]++
			counts[map[bool]string{true: "kept by prefill", false: "kept by decode"}[plan.Decode.Redundant]]++
		}
	}
	var out strings.Builder
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		fmt.Fprintf(&out, "%s: %d\n", name, counts[name])
	}
	return out.String()
}
