package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	// minMissedShare is the least share of their computed tokens that a cache hit must have saved the slow prompts, to count as the cause.
	minMissedShare = 1.0 / 3
	// From fullStore on, a block store may have evicted blocks.
	fullStore = 0.8
	// From dominantShare of the work on, a key is named.
	dominantShare = 2.0 / 3
)

// Circumstances are what the advice on some first tokens depends on, besides those tokens.
type Circumstances struct {
	// Objective is for their TTFT.
	Objective time.Duration
	// Workers are those of their models.
	Workers []*batonv1.Worker
	// Keys has what each API key has used meanwhile.
	Keys map[string]KeyUse
}

// KeyUse is how much work an API key has caused.
type KeyUse struct {
	DeviceMs float64
	// ComputedTokens are the prompt tokens that no cache had.
	ComputedTokens float64
}

// Diagnose explains the slowest first tokens: the stage that took most of their time, its likely cause, and what to do.
// It returns nil if there are no first tokens.
func Diagnose(all *FirstTokens, c Circumstances) *batonv1.Diagnosis {
	tail, rest, count := all.split()
	if count == 0 {
		return nil
	}
	stageMeans := map[string]float64{"remote": tail.remoteMs}
	if tail.remoteMs < tail.ttftMs {
		for i, ms := range tail.stagesMs {
			stageMeans[stats.StageNames[i]] = ms
		}
	}
	d := &batonv1.Diagnosis{Requests: int32(count), StagesMs: stats.StagesOf(stageMeans), Stage: largest(stageMeans)}
	if tail.ttftMs > 0 {
		d.Share = stageMeans[d.GetStage()] / tail.ttftMs
	}
	d.Cause, d.Advice = explain(d.GetStage(), &tail, &rest, c.Workers)
	switch d.GetCause() {
	case "prefill_backlog":
		// Decoding is often most of a key's device time, so that would blame the wrong key here.
		d.Advice += dominantKey(c.Keys, "computed prompt tokens", func(use KeyUse) float64 { return use.ComputedTokens })
	case "decode_slots", "kv_space", "first_step":
		d.Advice += dominantKey(c.Keys, "device time", func(use KeyUse) float64 { return use.DeviceMs })
	}
	if tail.ttftMs <= stats.Milliseconds(c.Objective) {
		d.Advice = fmt.Sprintf("The mean TTFT of the tail is within the objective of %s, so it needs no change.", c.Objective)
	}
	return d
}

// largest returns the name with the largest value. The names are sorted so that a tie always has the same winner.
func largest(values map[string]float64) string {
	return slices.MaxFunc(slices.Sorted(maps.Keys(values)), func(a, b string) int { return cmp.Compare(values[a], values[b]) })
}

// explain takes the means of the slowest first tokens and of the others.
func explain(stage string, tail, rest *firstTokenSums, workers []*batonv1.Worker) (cause, advice string) {
	switch {
	case stage == "queue" && 2*tail.coldStartMs > tail.stage("queue"):
		return "cold_start", "Requests waited for their model to load. Start workers before the traffic, or send it only once /readyz answers."
	case 2*tail.throttled >= 1 && slices.Contains([]string{"queue", "prefill", "first_step"}, stage):
		return "throttled_gpu", fmt.Sprintf(
			"A GPU of %s is throttled. Check its cooling and power, and add workers for the router to use instead.",
			strings.Join(slices.Sorted(slices.Values(tail.throttledWorkers)), ", "))
	case stage == "queue":
		return explainQueue(tail)
	case stage == "prefill":
		return explainPrefill(tail, rest, workers)
	case stage == "first_step" && 1000*tail.queues.streams < tail.ttftMs:
		return stage, "The first decode step is slow although hardly any stream was running, so more workers would not help. " +
			"Use a faster device, or a smaller or quantized model."
	default:
		return stage, remedies[stage]
	}
}

var remedies = map[string]string{
	"admit":      "Request bodies arrive or are checked slowly. Look at the clients' uplinks, large schemas, and the gateway's CPU.",
	"tokenize":   "Templates and tokenizing are slow. Give the decode workers' hosts more CPU, or send token ids.",
	"transfer":   "KV is slow to reach the engine. Use a faster link or disk, or halve the bytes with --kv-wire q8_0.",
	"first_step": "Decode steps are slow while other streams run. Add decode workers, or lower --decode-slots or --chunk.",
	"remote":     "A fallback endpoint answers slowly. Add workers, so that fewer requests go there.",
}

func explainQueue(tail *firstTokenSums) (cause, advice string) {
	q := tail.queues
	waits := map[string]float64{"prefill_backlog": q.prefill + q.handOff, "decode_slots": q.slots, "kv_space": q.space}
	cause = largest(waits)
	// A request that waits on a worker counts in that worker's queue itself, so the queues then add up to at least its own wait.
	waitedOnWorkers := 1000*(q.prefill+q.handOff+q.slots+q.space) >= tail.stage("queue")/2
	switch {
	case 2*tail.lostWorkerMs > tail.stage("queue"):
		return "worker_failure", "Requests lost their time on a worker that failed or drained. Look at the workers' events and logs."
	case !waitedOnWorkers:
		return "queue", "The workers reported hardly any queue, so more of them would not help. " +
			"Look at the concurrency limit of the requests' keys, and at the delay of NATS and of the network."
	case cause == "decode_slots":
		return cause, "Running streams held every slot of a decode worker. " +
			"Add decode workers, raise --decode-slots if ITL has room, or send bulk work as batch."
	case cause == "kv_space":
		return cause, "Running streams held the KV space of a decode worker that had free slots. Raise --decode-context, or add decode workers."
	case q.handOff > q.prefill && tail.stage("transfer") > tail.stage("prefill"):
		return "slow_link", "The decode workers' slots were held by requests whose KV was on its way. " + remedies["transfer"]
	case q.handOff > q.prefill/10:
		return cause, "Prompts waited for other prompts to be computed. Add prefill workers, or send bulk work as batch. " +
			"The queue shows on decode workers too, because a request holds its slot there while it waits for prefill."
	default:
		return cause, "Prompts waited for other prompts to be computed. Add prefill workers, or send bulk work as batch."
	}
}

func explainPrefill(tail, rest *firstTokenSums, workers []*batonv1.Worker) (cause, advice string) {
	tokens := func(mean float64) string { return humanize.Comma(int64(mean + 0.5)) }
	computed := tail.promptTokens - tail.cachedTokens
	// Misses are the cause only if the usual hit is over twice as long, and would have saved a good part of the slow prompts' work.
	missed := rest.cachedTokens - tail.cachedTokens
	if missed <= tail.cachedTokens || missed < minMissedShare*computed {
		advice = fmt.Sprintf("The slow prompts had %s tokens to compute", tokens(computed))
		if rest.count > 0 {
			advice += ", and the others " + tokens(rest.promptTokens-rest.cachedTokens)
		}
		return "prefill", advice + ". Shorten them, or give prefill faster devices."
	}
	return "cache_miss", fmt.Sprintf("The slow prompts had %s of %s tokens cached, and the others %s. %s",
		tokens(tail.cachedTokens), tokens(tail.promptTokens), tokens(rest.cachedTokens), cacheRemedy(workers))
}

// cacheRemedy advises a larger cache only if some worker's is full. A worker with a disk tier loses blocks only when that is full.
func cacheRemedy(workers []*batonv1.Worker) string {
	const keepPrefixes = "Put what prompts share at their beginning, and keep it the same."
	fullest, remedy := 0.0, ""
	for _, w := range workers {
		used, size, grow := w.GetLoad().GetCachedBytes(), w.GetCapacity().GetStoreBytes(), "Raise --kv-store, or add --kv-disk."
		if disk := w.GetCapacity().GetDiskBytes(); disk > 0 {
			used, size, grow = w.GetLoad().GetDiskBytes(), disk, "Raise --kv-disk."
		}
		if size > 0 && float64(used)/float64(size) >= fullest {
			fullest = float64(used) / float64(size)
			remedy = fmt.Sprintf("The cache of %s is %.0f%% full, so it may have evicted them. %s", w.GetId(), 100*fullest, grow)
		}
	}
	switch {
	case remedy == "":
		// vLLM and SGLang do not tell how full their caches are.
		return keepPrefixes
	case fullest < fullStore:
		return fmt.Sprintf("No cache is more than %.0f%% full, so a larger one would not help. %s", 100*fullest, keepPrefixes)
	default:
		return remedy
	}
}

// dominantKey returns a sentence on the one of several keys that took most of a resource, or nothing if none did.
func dominantKey(keys map[string]KeyUse, resource string, amount func(KeyUse) float64) string {
	total, amounts := 0.0, map[string]float64{}
	for key, use := range keys {
		amounts[key] = amount(use)
		total += amounts[key]
	}
	if len(keys) < 2 || total == 0 {
		return ""
	}
	key := largest(amounts)
	if amounts[key] < dominantShare*total {
		return ""
	}
	return fmt.Sprintf(" The key %q took %.0f%% of the %s, so lower limits for it would leave more to the others.",
		key, 100*amounts[key]/total, resource)
}
