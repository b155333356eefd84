package plan

import (
	"flag"
	"maps"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/baton/baton/benchmarks/internal/spread"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
)

var (
	traces = flag.String("traces", "", "more loads for BenchmarkRoles: trace `files`, with commas between them")
	ttft   = flag.Duration("ttft", time.Second, "BenchmarkRoles's TTFT objective")
	runs   = flag.Int("runs", 3, "BenchmarkRoles's runs of each load; each has its own seed, or its own part of a trace")
)

// lengths are the means of a kind of request. Each request has from half to one and a half times as many tokens.
type lengths struct{ input, output int }

var promptHeavy, answerHeavy = lengths{4096, 64}, lengths{256, 768}

// answersPerPrompt is how many answer-heavy requests keep a fleet about as busy as one prompt-heavy request.
const answersPerPrompt = 2.5

// traceRunRequests is how many of a trace's requests each run gets.
const traceRunRequests = 4000

// requestsOfRun returns the requests of one run of a load, at a rate.
type requestsOfRun func(run int, rate float64) []workload.Request

// arrivals returns Poisson arrivals over a period. at says which kind of request comes at a time, and how many times the rate those have.
func arrivals(period time.Duration, at func(*rand.Rand, time.Duration) (lengths, float64)) requestsOfRun {
	return func(run int, rate float64) (requests []workload.Request) {
		random := rand.New(rand.NewPCG(uint64(run)+1, 1))
		around := func(mean int) int { return mean/2 + random.IntN(mean) }
		for now := time.Duration(0); now < period; {
			kind, factor := at(random, now)
			input := around(kind.input)
			parts := []workload.Part{{ID: random.Uint64(), Tokens: input}}
			requests = append(requests, workload.Request{At: now, Input: input, Output: around(kind.output), Parts: parts})
			now += cost.Duration(random.ExpFloat64() / (rate * factor))
		}
		return requests
	}
}

// partsOfTrace gives each run the next part of a trace, sped up or slowed down to the rate.
func partsOfTrace(b *testing.B, path string) requestsOfRun {
	source, err := workload.Open(workload.Spec{Trace: path})
	testkit.Check(b, err)
	all := source.Generate(0, 0, 0)
	if len(all) < *runs*traceRunRequests {
		b.Fatalf("%s has %d requests, and each run needs %d; lower -runs", path, len(all), traceRunRequests)
	}
	return func(run int, rate float64) []workload.Request {
		part := slices.Clone(all[run*traceRunRequests:][:traceRunRequests])
		start := part[0].At
		recordedRate := traceRunRequests / (part[len(part)-1].At - start).Seconds()
		for i, r := range part {
			part[i].At = cost.Duration((r.At - start).Seconds() * recordedRate / rate)
		}
		return part
	}
}

type rolesLoad struct {
	name     string
	requests requestsOfRun
}

func rolesLoads(b *testing.B) []rolesLoad {
	steady := func(promptHeavyShare float64) requestsOfRun {
		return arrivals(time.Minute, func(random *rand.Rand, _ time.Duration) (lengths, float64) {
			if random.Float64() < promptHeavyShare {
				return promptHeavy, 1
			}
			return answerHeavy, 1
		})
	}
	swing := arrivals(4*time.Minute, func(_ *rand.Rand, now time.Duration) (lengths, float64) {
		if now/time.Minute%2 == 0 {
			return promptHeavy, 1
		}
		return answerHeavy, answersPerPrompt
	})
	loads := []rolesLoad{{"prompt-heavy", steady(1)}, {"answer-heavy", steady(0)}, {"mixed", steady(0.5)}, {"swing", swing}}
	for path := range strings.FieldsFuncSeq(*traces, func(r rune) bool { return r == ',' }) {
		loads = append(loads, rolesLoad{filepath.Base(path), partsOfTrace(b, path)})
	}
	return loads
}

// BenchmarkRoles simulates eight H100s with Llama-3.1-8B, and compares the goodput of elastic roles, from each ratio,
// with that of the best colocated fleet and of the best fixed ratio. It logs each figure's median and range over the runs.
func BenchmarkRoles(b *testing.B) {
	objectives := map[string]score.Objective{
		"gap=100ms": {TTFT: *ttft, Gap: 100 * time.Millisecond},
		"gap=30ms":  {TTFT: *ttft, Gap: 30 * time.Millisecond},
	}
	for _, load := range rolesLoads(b) {
		for _, name := range slices.Sorted(maps.Keys(objectives)) {
			b.Run(load.name+"/"+name, func(b *testing.B) { reportRoles(b, load, objectives[name]) })
		}
	}
}

func reportRoles(b *testing.B, load rolesLoad, objective score.Objective) {
	var colocated, always, auto, elastic, ofBest []float64
	for run := range *runs {
		g := compareRoles(b, func(rate float64) []workload.Request { return load.requests(run, rate) }, objective)
		colocated = append(colocated, g.colocated)
		always = append(always, g.always)
		auto = append(auto, g.auto)
		elastic = append(elastic, g.elastic)
		ofBest = append(ofBest, g.elastic/max(g.colocated, g.always, g.auto))
	}
	b.Logf("colocated %s, fixed always %s, fixed auto %s, worst elastic %s, elastic ÷ best %s",
		spread.Range(colocated, 1), spread.Range(always, 1), spread.Range(auto, 1), spread.Range(elastic, 1), spread.Range(ofBest, 2))
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(spread.Median(ofBest), "worst-elastic÷best")
}

// bisect narrows the range between a passing and a failing rate, until their ratio is within the precision. It returns the passing end.
func bisect(passing, failing, precision float64, passes func(float64) bool) float64 {
	for failing/passing > 1+precision {
		middle := math.Sqrt(passing * failing)
		if passes(middle) {
			passing = middle
		} else {
			failing = middle
		}
	}
	return passing
}

// goodputs are those of the best colocated fleet, of the best fixed ratio with each --split, and of elastic roles from their worst ratio.
type goodputs struct{ colocated, always, auto, elastic float64 }

func compareRoles(b *testing.B, requestsAt func(rate float64) []workload.Request, objective score.Objective) goodputs {
	const workers, lowestRate, highestRate, precision = 8, 2, 250, 0.02
	all := testkit.Must(readCatalogue(""))
	h100 := &machine{kind: estimateWorker(all.models["llama-3.1-8b"].Shape, all.gpus["h100"], 1, "f16")}
	e := &evaluator{objective: objective, overheadMS: defaultOverheadMS}
	passes := func(d design) func(float64) bool {
		return func(rate float64) bool { return testkit.Must(e.cluster(d).Meets(b.Context(), requestsAt(rate))) }
	}
	// improve returns the goodput of a design if that is above the best so far.
	improve := func(best float64, d design) float64 {
		if !passes(d)(best * (1 + precision)) {
			return best
		}
		return bisect(best*(1+precision), highestRate, precision, passes(d))
	}
	fleet := func(prefill int, split route.Split, roles route.Roles) design {
		sizes := policy.Fleet{Prefill: prefill, Decode: workers - prefill}
		return design{Fleet: sizes, prefillOn: h100, decodeOn: h100, split: split, roles: roles, link: defaultLink}
	}

	colocated, always, auto := float64(lowestRate), float64(lowestRate), float64(lowestRate)
	for _, chunk := range chunkSizes {
		d := colocatedDesign(h100, workers, defaultLink)
		d.chunk = chunk
		colocated = improve(colocated, d)
	}
	for _, prefill := range []int{4, 5, 3, 6, 2, 7, 1} {
		always = improve(always, fleet(prefill, route.Always, route.Fixed))
		auto = improve(auto, fleet(prefill, route.Auto, route.Fixed))
	}
	best := max(colocated, always, auto)
	if best == lowestRate {
		b.Fatal("no fleet meets the objective at any rate; raise -ttft")
	}
	// The rate rises while an even ratio passes, and then falls until every ratio has passed.
	elastic := best
	for passes(fleet(workers/2, route.Auto, route.Elastic))(elastic * (1 + 2*precision)) {
		elastic *= 1 + 2*precision
	}
	for prefill := 1; prefill < workers; prefill++ {
		for elastic > lowestRate && !passes(fleet(prefill, route.Auto, route.Elastic))(elastic) {
			elastic /= 1 + precision
		}
	}
	return goodputs{colocated, always, auto, elastic}
}
