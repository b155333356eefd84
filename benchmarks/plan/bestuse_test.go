package plan_test

import (
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/baton/baton/benchmarks/plan"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
)

// largeModel is a load on which larger workers make a far better colocated fleet.
func largeModel() plan.Config {
	c := configFor(4, 2000, 30, score.Objective{TTFT: time.Second, Gap: 30 * time.Millisecond})
	c.Model = "llama-3.1-70b"
	c.WeightBits = 8
	c.TensorParallel = nil
	c.Workload.Requests = 200
	return c
}

// goodputOf judges one fleet, whose workers have so many GPUs.
func goodputOf(t *testing.T, c plan.Config, fleet policy.Fleet, prefillGPUs, decodeGPUs int) float64 {
	c.GPUCount = 0
	c.Uncertainty = 0
	c.Out = ""
	c.Fleet = fleet
	c.Goodput = true
	c.PrefillTensorParallel = []int{prefillGPUs}
	c.DecodeTensorParallel = []int{decodeGPUs}
	if goodput := run(t, c).Fleets[0].Goodput; goodput != nil {
		return *goodput
	}
	return 0
}

func bestColocatedOnEight(t *testing.T, c plan.Config) (best float64) {
	for _, size := range []int{2, 4, 8} {
		best = max(best, goodputOf(t, c, policy.Fleet{Decode: 8 / size}, size, size))
	}
	return best
}

func TestAGainIsOverTheBestColocatedLayoutWhateverTheFleetsOwnSize(t *testing.T) {
	c := largeModel()
	best := bestColocatedOnEight(t, c)
	if sameSize := goodputOf(t, c, policy.Fleet{Decode: 4}, 2, 2); sameSize > best/1.2 {
		t.Fatalf("the load does not tell the layouts apart: %g and %g requests/s", sameSize, best)
	}
	c.TensorParallel = []int{2}
	given := c
	given.Fleet = policy.Fleet{Prefill: 3, Decode: 1}
	given.Goodput = true
	counted := c
	counted.GPUCount = 8
	for name, config := range map[string]plan.Config{"a given fleet": given, "a count of GPUs": counted, "the cheapest fleet": c} {
		r := run(t, config)
		split := r.Fleets[slices.IndexFunc(r.Fleets, func(f plan.Fleet) bool { return f.Prefill > 0 })]
		const priceOfEight = 24
		if want := *split.Goodput / split.Cost / (best / priceOfEight); *r.GoodputGain > want*1.025 {
			t.Errorf("for %s the gain is %.2f, but only %.2f over the best layout:\n%s", name, *r.GoodputGain, want, r.Text())
		}
	}
}

func TestACountOfGPUsGetsItsBestRatioAndSizes(t *testing.T) {
	c := largeModel()
	c.GPUCount = 8
	c.Uncertainty = 0.1
	c.Out = t.TempDir()
	r := run(t, c)
	best := r.Fleets[0]
	if best.Prefill*best.Prefiller.GPUs+best.Decode*best.Decoder.GPUs != 8 {
		t.Fatalf("want a split of all GPUs:\n%s", r.Text())
	}
	for _, other := range [][4]int{{1, 3, 2, 2}, {2, 2, 2, 2}, {3, 1, 2, 2}, {2, 1, 2, 4}, {1, 2, 4, 2}, {1, 1, 4, 4}} {
		if got := goodputOf(t, c, policy.Fleet{Prefill: other[0], Decode: other[1]}, other[2], other[3]); got > *best.Goodput*1.001 {
			t.Errorf("%d serves %g requests/s, which is more than the best:\n%s", other, got, r.Text())
		}
	}
	for name, figure := range map[string]struct {
		value float64
		*plan.Range
	}{"goodput": {*best.Goodput, best.Ranges.Goodput}, "TTFT": {best.TTFT.P90, best.Ranges.TTFT}, "gain": {*r.GoodputGain, r.GainRange}} {
		if figure.Low > figure.value || figure.High < figure.value || figure.Low == figure.High {
			t.Errorf("the %s of %g has the interval %g", name, figure.value, *figure.Range)
		}
	}
	page := string(testkit.Must(os.ReadFile(filepath.Join(c.Out, "report.html"))))
	testkit.WantText(t, page, "on 8 × h100", "The best use of them is", "link", "limited by", "<img")
}

func TestACountOfGPUsNeedsNoRateAndTriesEachSetting(t *testing.T) {
	c := configFor(0, 300, 20, score.Objective{TTFT: 100 * time.Millisecond, TPOT: 100 * time.Millisecond})
	c.GPUs = nil
	c.GPUCount = 3
	c.Split = route.Auto
	c.Roles = route.Elastic
	c.Workload.Requests = 300
	r := run(t, c)
	if share := r.Setup.Rate / *r.Fleets[0].Goodput; math.Abs(share-0.8) > 0.05 {
		t.Errorf("the latencies are for %.2f of the goodput", share)
	}
	testkit.WantText(t, r.Text(), "does not pay on 3 × h100", "taken to be H100s", "\nelastic ", "\nauto ", "\nsplit ")
	c.GPUCount = 1
	testkit.WantText(t, run(t, c).Text(), "No split fleet", "1 colocated worker of 1 GPU")
}

func TestOfManyRatiosTheBestIsFoundAndShown(t *testing.T) {
	c := configFor(30, 4000, 20, score.Objective{TTFT: 300 * time.Millisecond, Gap: 8 * time.Millisecond})
	c.Catalogue = write(t, "c.yaml", "gpus: {h100: {peer_bandwidth: 1, host_bandwidth: 10000}}")
	c.GPUCount = 11
	r := run(t, c)
	for _, ratio := range r.Ratios {
		if got := ratio.Goodputs[0].Goodput; got > *r.Fleets[0].Goodput {
			t.Errorf("%s serves %g requests/s, which is more than the best", ratio.Fleet, got)
		}
	}
	for _, prefill := range []int{r.Fleets[0].Prefill - 1, r.Fleets[0].Prefill + 1} {
		if prefill < c.GPUCount && goodputOf(t, c, policy.Fleet{Prefill: prefill, Decode: c.GPUCount - prefill}, 1, 1) > *r.Fleets[0].Goodput {
			t.Errorf("%d prefill workers serve more than the best", prefill)
		}
	}
	testkit.WantText(t, r.Text(), "A split pays on 11 × h100", "Goodput by ratio")
}

func TestEachFleetNamesWhatLimitsIt(t *testing.T) {
	slowLink := kvtransfer.Rate(1e9 / 8)
	for want, c := range map[string]struct {
		rate          float64
		input, output int
		change        func(*plan.Config)
	}{
		// The requests that wait for prefill or for the link fill the decode worker's KV space, which is not the cause.
		"prefill":  {20, 8000, 10, func(*plan.Config) {}},
		"link":     {5, 4000, 10, func(c *plan.Config) { c.Link = &slowLink }},
		"decode":   {10, 100, 300, func(c *plan.Config) { c.Objective.TPOT = 6 * time.Millisecond }},
		"KV space": {3, 1000, 400, func(c *plan.Config) { c.Catalogue = write(t, "c.yaml", "gpus: {h100: {memory: 18.5}}") }},
		"slots": {1000, 10, 200, func(c *plan.Config) {
			c.Catalogue = write(t, "c.yaml", "gpus: {h100: {tflops: 100000}}")
			c.Objective.TTFT = 100 * time.Millisecond
			c.Workload.Requests = 400
		}},
	} {
		config := configFor(c.rate, c.input, c.output, score.Objective{TTFT: time.Second})
		config.Fleet = policy.Fleet{Prefill: 1, Decode: 1}
		config.Workload.Requests = 200
		c.change(&config)
		testkit.WantText(t, run(t, config).Text(), "The fleet 1:1 misses the objective. It is limited by "+want)
	}
}
