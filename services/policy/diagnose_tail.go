package policy

import (
	"maps"
	"math"
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	// The tail is the slowest one in tailDivisor requests, which are those above the 95th percentile.
	tailDivisor = 20
	// bucketsPerDoubling puts first tokens together whose TTFTs differ by less than 19%.
	bucketsPerDoubling = 4
	// maxNamedWorkers bounds the throttled workers that a diagnosis names.
	maxNamedWorkers = 8
)

// FirstToken is how one prompt got its first token.
type FirstToken struct {
	Record       *batonv1.Record
	PromptTokens int
	// LostWorker is set if a worker failed under the prompt first, or drained.
	LostWorker bool
	// Queues are those of the model's workers, summed over the prompt's wait.
	Queues Queues
}

// FirstTokens keeps what Diagnose needs of any number of first tokens in bounded memory, as sums for each range of TTFT.
// Its zero value is empty.
type FirstTokens struct {
	byTTFT map[int]*firstTokenSums
}

// firstTokenSums has sums over some first tokens, or their means.
type firstTokenSums struct {
	count                         float64
	ttftMs, coldStartMs, remoteMs float64
	stagesMs                      [len(stats.StageNames)]float64
	promptTokens, cachedTokens    float64
	// lostWorkerMs is the queue stage of the requests that lost a worker.
	lostWorkerMs float64
	// throttled counts the requests that were routed to a throttled GPU.
	throttled        float64
	throttledWorkers []string
	queues           Queues
}

func (s *firstTokenSums) add(other *firstTokenSums, factor float64) {
	s.count += factor * other.count
	s.ttftMs += factor * other.ttftMs
	s.coldStartMs += factor * other.coldStartMs
	s.remoteMs += factor * other.remoteMs
	for i, ms := range other.stagesMs {
		s.stagesMs[i] += factor * ms
	}
	s.promptTokens += factor * other.promptTokens
	s.cachedTokens += factor * other.cachedTokens
	s.lostWorkerMs += factor * other.lostWorkerMs
	s.throttled += factor * other.throttled
	s.queues.Add(other.queues, factor)
	for _, id := range other.throttledWorkers {
		if factor > 0 && len(s.throttledWorkers) < maxNamedWorkers && !slices.Contains(s.throttledWorkers, id) {
			s.throttledWorkers = append(s.throttledWorkers, id)
		}
	}
}

func (s *firstTokenSums) stage(name string) float64 {
	return s.stagesMs[slices.Index(stats.StageNames[:], name)]
}

func (f *FirstTokens) bucket(index int) *firstTokenSums {
	if f.byTTFT == nil {
		f.byTTFT = map[int]*firstTokenSums{}
	}
	if f.byTTFT[index] == nil {
		f.byTTFT[index] = new(firstTokenSums)
	}
	return f.byTTFT[index]
}

// Add counts one first token.
func (f *FirstTokens) Add(first FirstToken) {
	r := first.Record
	one := firstTokenSums{
		count: 1, ttftMs: r.GetTtftMs(), coldStartMs: r.GetColdStartMs(), queues: first.Queues,
		promptTokens: float64(first.PromptTokens), cachedTokens: float64(stats.Cached(r.GetCache())),
		throttled: float64(min(1, len(r.GetThrottledWorkers()))), throttledWorkers: r.GetThrottledWorkers(),
	}
	if first.LostWorker {
		one.lostWorkerMs = r.GetStagesMs().GetQueue()
	}
	if r.GetStagesMs() == nil {
		one.remoteMs = r.GetTtftMs()
	}
	for stage, ms := range stats.EachStage(r.GetStagesMs()) {
		one.stagesMs[slices.Index(stats.StageNames[:], stage)] = ms
	}
	f.bucket(int(bucketsPerDoubling*math.Log2(max(1, r.GetTtftMs())))).add(&one, 1)
}

// Merge counts other first tokens too.
func (f *FirstTokens) Merge(other *FirstTokens) {
	for index, sums := range other.byTTFT {
		f.bucket(index).add(sums, 1)
	}
}

// split returns the means of the slowest 5% and of the rest, and the number of the former.
// The range of TTFT in which the tail begins is divided between the two in proportion.
func (f *FirstTokens) split() (tail, rest firstTokenSums, tailCount float64) {
	all := 0.0
	for _, sums := range f.byTTFT {
		all += sums.count
	}
	tailCount = math.Ceil(all / tailDivisor)
	wanted := tailCount
	for _, index := range slices.Backward(slices.Sorted(maps.Keys(f.byTTFT))) {
		sums := f.byTTFT[index]
		taken := min(wanted, sums.count)
		wanted -= taken
		tail.add(sums, taken/sums.count/tailCount)
		rest.add(sums, (sums.count-taken)/sums.count/max(1, all-tailCount))
	}
	return tail, rest, tailCount
}
