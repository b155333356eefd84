package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

// FirstToken is how one prompt got its first token. Thousands are kept, so it holds none of the record's pointers.
type FirstToken struct {
	TTFTMs                     float64
	coldStartMS                float64
	stagesMS                   [len(stats.StageNames)]float64
	remote                     bool
	promptTokens, cachedTokens int
	throttled                  []string
}

// NewFirstToken takes what it needs of a record.
func NewFirstToken(r *batonv1.Record, promptTokens int) FirstToken {
	f := FirstToken{
		TTFTMs: r.GetTtftMs(), coldStartMS: r.GetColdStartMs(), remote: r.GetStagesMs() == nil,
		promptTokens: promptTokens, cachedTokens: int(stats.Cached(r.GetCache())), throttled: r.GetThrottledWorkers(),
	}
	for stage, ms := range stats.EachStage(r.GetStagesMs()) {
		f.stagesMS[slices.Index(stats.StageNames[:], stage)] = ms
	}
	return f
}

const (
	// tailPart is the requests above the 95th percentile.
	tailPart = 20
	// A load with less of its prompts cached than this has no cache to miss.
	usualHits = 0.2
)

var remedies = map[string]string{
	"admit":      "Request bodies arrive or are checked slowly. Look at the clients' uplinks, large schemas, and the gateway's CPU.",
	"tokenize":   "Templates and tokenizing are slow. Give the decode workers' hosts more CPU, or send token ids.",
	"queue":      "Requests wait for a worker. Add workers of the role that has a queue, raise --decode-slots or --decode-context, or send bulk work as batch.",
	"prefill":    "Computing the prompts takes the time. Put their shared parts first so that the cache has them, shorten them, or give prefill more or faster devices.",
	"transfer":   "KV is slow to reach the engine. Use a faster link or disk, or halve the bytes with --kv-wire q8_0.",
	"first_step": "Decode steps are slow. Add decode workers, or lower --decode-slots or --chunk.",
	"remote":     "A fallback endpoint answers slowly. Add workers, so that fewer requests go there.",
	"cold_start": "Requests waited for their model to load. Start workers before the traffic, or send it only once /readyz answers.",
}

// Diagnose explains the slowest first tokens. It is nil if there are none.
func Diagnose(all []FirstToken) *batonv1.Diagnosis {
	if len(all) == 0 {
		return nil
	}
	all = slices.SortedFunc(slices.Values(all), func(a, b FirstToken) int { return cmp.Compare(b.TTFTMs, a.TTFTMs) })
	count := (len(all) + tailPart - 1) / tailPart
	tail, rest := all[:count], all[count:]
	means, total, loading := map[string]float64{}, 0.0, 0.0
	for _, first := range tail {
		total, loading = total+first.TTFTMs/float64(count), loading+first.coldStartMS/float64(count)
		if first.remote {
			means["remote"] += first.TTFTMs / float64(count)
			continue
		}
		for i, ms := range first.stagesMS {
			means[stats.StageNames[i]] += ms / float64(count)
		}
	}
	d := &batonv1.Diagnosis{Requests: int32(count), StagesMs: stats.StagesOf(means)}
	for stage, ms := range means {
		if d.GetStage() == "" || ms > means[d.GetStage()] || ms == means[d.GetStage()] && stage < d.GetStage() {
			d.Stage = stage
		}
	}
	if total > 0 {
		d.Share = means[d.GetStage()] / total
	}

	switch throttled := throttledFor(tail); {
	case d.GetStage() == "queue" && 2*loading > means["queue"]:
		d.Cause, d.Advice = "cold_start", remedies["cold_start"]
	case len(throttled) > 0 && slices.Contains([]string{"queue", "prefill", "first_step"}, d.GetStage()):
		d.Cause, d.Advice = "throttled_gpu", fmt.Sprintf("A GPU of %s is throttled. Check its cooling and power, and add workers for the router to use instead.", strings.Join(throttled, ", "))
	case d.GetStage() == "prefill" && missedCache(tail, rest):
		d.Cause, d.Advice = "cache_miss", fmt.Sprintf(
			"The slow prompts had %.0f tokens cached, and the others %.0f. Keep prompts' beginnings the same, raise --kv-store or add --kv-disk.", meanOf(tail, cached), meanOf(rest, cached))
	default:
		d.Cause, d.Advice = d.GetStage(), remedies[d.GetStage()]
	}
	return d
}

// throttledFor names the throttled workers, if at least half of the requests met one.
func throttledFor(tail []FirstToken) (workers []string) {
	met := 0
	for _, first := range tail {
		workers, met = append(workers, first.throttled...), met+min(1, len(first.throttled))
	}
	if 2*met < len(tail) {
		return nil
	}
	slices.Sort(workers)
	return slices.Compact(workers)
}

// missedCache compares tokens and not shares, since a long prompt with the usual prefix has missed nothing.
func missedCache(tail, rest []FirstToken) bool {
	usual := meanOf(rest, cached)
	return usual >= usualHits*meanOf(rest, func(f FirstToken) int { return f.promptTokens }) && 2*meanOf(tail, cached) < usual
}

func cached(f FirstToken) int { return f.cachedTokens }

func meanOf(firsts []FirstToken, tokens func(FirstToken) int) float64 {
	sum := 0
	for _, first := range firsts {
		sum += tokens(first)
	}
	return float64(sum) / float64(max(1, len(firsts)))
}
