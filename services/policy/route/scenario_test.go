package route

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit"
)

// TestScenarios runs the files in testdata. With -rewrite it writes their outputs anew, for review as a diff.
func TestScenarios(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		var view View
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			lines, args := linesOf(d.Input), fields{}
			for _, arg := range d.CmdArgs {
				args[arg.Key] = strings.Join(arg.Vals, ",")
			}
			switch d.Cmd {
			case "fleet":
				view = fleetOf(lines, args)
				return ""
			case "route":
				return routeAll(view, lines, args)
			case "spread":
				return spread(view, args)
			default:
				t.Fatalf("there is no command %q", d.Cmd)
				return ""
			}
		})
	})
}

// fields are a line's name=value pairs. Its first word is under the empty name.
type fields map[string]string

func linesOf(input string) (lines []fields) {
	for line := range strings.Lines(input) {
		words := strings.Fields(line)
		f := fields{"": words[0]}
		for _, word := range words[1:] {
			name, value, _ := strings.Cut(word, "=")
			f[name] = value
		}
		lines = append(lines, f)
	}
	return lines
}

func (f fields) int(name string, absent int) int {
	return testkit.Must(strconv.Atoi(cmp.Or(f[name], strconv.Itoa(absent))))
}

func (f fields) seconds(name string) float64 {
	return testkit.Must(time.ParseDuration(cmp.Or(f[name], "0s"))).Seconds()
}

func (f fields) class() policy.Class {
	return policy.Class(cmp.Or(f["class"], string(policy.Interactive)))
}

// tokensOf reads "a2000+b50": runs of tokens that are equal where their letters are.
func tokensOf(prompt string) (tokens []int32) {
	for run := range strings.SplitSeq(prompt, "+") {
		tokens = append(tokens, testkit.Prompt(int(run[0]), testkit.Must(strconv.Atoi(run[1:])))...)
	}
	return tokens
}

// fleetOf takes a worker whose name begins with p for a prefill worker.
func fleetOf(lines []fields, args fields) View {
	view := View{Rivals: args.int("rivals", 0)}
	for _, f := range lines {
		streams, costs := f.int("streams", 0), proto.CloneOf(testkit.DeviceCosts[cmp.Or(f["device"], args["device"], "gpu")])
		costs.LinkToken = cmp.Or(f.seconds("link"), costs.GetLinkToken())
		c := &Candidate{
			Worker: &batonv1.Worker{
				Id: f[""], Address: f[""], Model: "m", Costs: costs, Fingerprint: &batonv1.Fingerprint{Weights: f["weights"]},
				Capacity: &batonv1.Capacity{
					ContextTokens: int32(f.int("context", 1<<17)), KvTokens: int32(f.int("space", 400_000)), Slots: int32(f.int("slots", 128)), BatchTokens: 2048, StoreBytes: 1,
				},
				Load: &batonv1.Load{Running: int32(streams), ReservedKvTokens: int32(1000 * streams)},
			},
			Work:  &batonv1.Work{Streams: int32(streams), ContextTokens: int64(1000 * streams), Itl: 0.1},
			Cache: new(kvtransfer.Index),
		}
		if f.class() == policy.Batch {
			c.Work.Itl, c.Work.BatchSlots, c.Work.BatchKvTokens = 0, int32(streams), int64(1000*streams)
		}
		if backlog := f.seconds("backlog"); backlog > 0 {
			c.Work.Pending = []*batonv1.Pending{{Seconds: float32(backlog), Due: float32(f.seconds("due"))}}
		}
		if f["throttled"] != "" {
			c.Gpus = []*batonv1.GPU{{Throttled: new(true)}}
		}
		if f["has"] != "" {
			tokens, report := tokensOf(f["has"]), new(batonv1.CacheReport)
			for _, block := range kvtransfer.NewChain(c.GetFingerprint(), "", tokens).Blocks(f.int("from", 0), len(tokens)) {
				report.Added = append(report.Added, block.Hint())
			}
			c.Cache.Apply(report)
		}
		if c.GetId()[0] == 'p' {
			view.Prefillers = append(view.Prefillers, c)
		} else {
			view.Decoders = append(view.Decoders, c)
		}
	}
	return view
}

func requestOf(f fields, seed int) Request {
	tokens, objective := tokensOf(f[""]), policy.Objectives{}.Of(f.class())
	return Request{
		Tokens: len(tokens), MaxTokens: 200, Class: f.class(), TTFTLeft: objective.TTFT.Seconds(), ITL: objective.ITL.Seconds(),
		Seed: uint64(f.int("key", seed)), Sticky: f["key"] != "",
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
func routeAll(view View, lines []fields, args fields) string {
	var out strings.Builder
	for i, f := range lines {
		view.Turn = i
		plan := Route(Router(args["router"]), Split(cmp.Or(args["split"], string(Auto))), view, requestOf(f, i))
		fmt.Fprintf(&out, "%s: %s in %.0f ms", f[""], plan.path(), 1000*plan.TTFT)
		for _, a := range []Assignment{plan.Prefill, plan.Decode} {
			for _, source := range a.Sources {
				fmt.Fprintf(&out, ", up to %d from %s", source.GetEnd(), source.GetAddress())
			}
			if a.Candidate != nil {
				a.Unseen = append(a.Unseen, a.Claim)
				defer func() { a.Unseen = nil }()
			}
		}
		if _, why := args["why"]; why {
			fmt.Fprintf(&out, " (%s)", plan.Reason)
		}
		if plan.Obstacle != nil {
			fmt.Fprintf(&out, " (%v)", plan.Obstacle)
		}
		out.WriteString("\n")
	}
	return out.String()
}

// spread has many gateways each route one request from the same reports.
func spread(view View, args fields) string {
	counts := map[string]int{}
	args[""] = args["prompt"]
	for seed := range 100 {
		plan := Route(ByCost, Split(cmp.Or(args["split"], string(Auto))), view, requestOf(args, seed))
		counts[plan.Decode.GetId()]++
		if plan.Prefill.Candidate != nil {
			counts[plan.Prefill.GetId()]++
			counts[map[bool]string{true: "kept by prefill", false: "kept by decode"}[plan.Decode.Spare]]++
		}
	}
	var out strings.Builder
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		fmt.Fprintf(&out, "%s: %d\n", name, counts[name])
	}
	return out.String()
}

// prefillAll plays prompts through one worker's chunks.
