package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

// FirstToken is how one prompt got its first token. The gateway keeps thousands, so this copies figures and does not point to the record.
type FirstToken struct {
	TTFTMs                     float64
	coldStartMS                float64
	stagesMS                   [len(stats.StageNames)]float64
	remote                     bool
	promptTokens, cachedTokens int
	throttled                  []string
}

// NewFirstToken copies from a record what Diagnose needs.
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
	// The tail is the slowest one in tailDivisor requests, which are those above the 95th percentile.
	tailDivisor = 20
	// minHitRate is the least share of cached prompt tokens at which a workload counts as relying on the cache.
	minHitRate = 0.2
)

var remedies = map[string]string{
	"admit":    "Request bodies arrive or are checked slowly. Look at the clients' uplinks, large schemas, and the gateway's CPU.",
	"tokenize": "Templates and tokenizing are slow. Give the decode workers' hosts more CPU, or send token ids.",
	"queue": "Requests wait for a worker. Add workers of the role that has a queue, " +
		"raise --decode-slots or --decode-context, or send bulk work as batch.",
	"prefill": "Computing the prompts takes the time. Put their shared parts first so that the cache has them, " +
		"shorten them, or give prefill more or faster devices.",
	"transfer":   "KV is slow to reach the engine. Use a faster link or disk, or halve the bytes with --kv-wire q8_0.",
	"first_step": "Decode steps are slow. Add decode workers, or lower --decode-slots or --chunk.",
	"remote":     "A fallback endpoint answers slowly. Add workers, so that fewer requests go there.",
	"cold_start": "Requests waited for their model to load. Start workers before the traffic, or send it only once /readyz answers.",
}

// Diagnose explains the slowest first tokens: the stage that took most of their time, its likely cause, and what to do.
// It returns nil if there are no first tokens.
func Diagnose(all []FirstToken) *batonv1.Diagnosis {
	if len(all) == 0 {
		return nil
	}
	all = slices.SortedFunc(slices.Values(all), func(a, b FirstToken) int { return cmp.Compare(b.TTFTMs, a.TTFTMs) })
	count := (len(all) + tailDivisor - 1) / tailDivisor
	tail, rest := all[:count], all[count:]

	stageMeans := map[string]float64{}
	var meanTTFT, meanColdStart float64
	for _, first := range tail {
		meanTTFT += first.TTFTMs / float64(count)
		meanColdStart += first.coldStartMS / float64(count)
		if first.remote {
			stageMeans["remote"] += first.TTFTMs / float64(count)
			continue
		}
		for i, ms := range first.stagesMS {
			stageMeans[stats.StageNames[i]] += ms / float64(count)
		}
	}
	// The names are sorted so that a tie always has the same winner.
	stage := slices.MaxFunc(slices.Sorted(maps.Keys(stageMeans)), func(a, b string) int { return cmp.Compare(stageMeans[a], stageMeans[b]) })
	d := &batonv1.Diagnosis{Requests: int32(count), StagesMs: stats.StagesOf(stageMeans), Stage: stage}
	if meanTTFT > 0 {
		d.Share = stageMeans[stage] / meanTTFT
	}

	throttled := throttledFor(tail)
	switch {
	case stage == "queue" && 2*meanColdStart > stageMeans["queue"]:
		d.Cause = "cold_start"
		d.Advice = remedies["cold_start"]
	case len(throttled) > 0 && slices.Contains([]string{"queue", "prefill", "first_step"}, stage):
		d.Cause = "throttled_gpu"
		d.Advice = fmt.Sprintf("A GPU of %s is throttled. Check its cooling and power, and add workers for the router to use instead.",
			strings.Join(throttled, ", "))
	case stage == "prefill" && missedCache(tail, rest):
		d.Cause = "cache_miss"
		d.Advice = fmt.Sprintf("The slow prompts had %.0f tokens cached, and the others %.0f. "+
			"Keep prompts' beginnings the same, raise --kv-store or add --kv-disk.", meanOf(tail, cached), meanOf(rest, cached))
	default:
		d.Cause = stage
		d.Advice = remedies[stage]
	}
	return d
}

// throttledFor names the throttled workers, if at least half of the tail's requests ran on such a worker.
func throttledFor(tail []FirstToken) (workers []string) {
	met := 0
	for _, first := range tail {
		workers = append(workers, first.throttled...)
		met += min(1, len(first.throttled))
	}
	if 2*met < len(tail) {
		return nil
	}
	slices.Sort(workers)
	return slices.Compact(workers)
}

// missedCache reports whether the tail had less than half as many tokens cached as the other requests. It compares tokens and not
// shares, because a long prompt that starts with the usual cached prefix has missed nothing.
func missedCache(tail, rest []FirstToken) bool {
	usual := meanOf(rest, cached)
	return usual >= minHitRate*meanOf(rest, func(f FirstToken) int { return f.promptTokens }) && 2*meanOf(tail, cached) < usual
}

func cached(f FirstToken) int { return f.cachedTokens }

func meanOf(firsts []FirstToken, tokens func(FirstToken) int) float64 {
	sum := 0
	for _, first := range firsts {
		sum += tokens(first)
	}
	return float64(sum) / float64(max(1, len(firsts)))
}
