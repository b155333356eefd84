package cost

import (
	"maps"
	"math/bits"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	// assumedBytesPerSecond stands for a link or a disk until it has been measured.
	assumedBytesPerSecond = 1e9
	// linkMemory is how long a link's speed is believed, so that a slow one is tried again.
	linkMemory = 5 * time.Minute
	maxLinks   = 32
	// paceMemory is about how many tokens a speed is averaged over.
	paceMemory = 512 * kvtransfer.BlockTokens
)

// Learner makes Costs of one worker's measurements.
type Learner struct {
	// These are the engine's.
	LeastChunk, BlockBytes        int
	WholeState, AttendsWholeCache bool

	chunks, steps, exports, sampling regression
	imports, disk                    pace
	links                            map[string]*pace
}

// pace is an average of seconds for each token.
type pace struct {
	tokens, seconds float64
	at              time.Time
}

func (p *pace) observe(now time.Time, tokens int, took time.Duration) {
	kept := paceMemory / (paceMemory + float64(tokens))
	if now.Sub(p.at) > linkMemory {
		kept = 0
	}
	// A short block's time is mostly that of its message, and would make a token look slow.
	p.tokens, p.seconds, p.at = p.tokens*kept+float64(max(tokens, kvtransfer.BlockTokens)), p.seconds*kept+took.Seconds(), now
}

func (p *pace) or(assumed float64) float64 {
	if p.tokens == 0 {
		return assumed
	}
	return p.seconds / p.tokens
}

func magnitude(n int) int { return bits.Len(uint(n)) }

// Chunk takes in a prefill call of so many tokens and Pairs.
func (l *Learner) Chunk(tokens int, pairs float64, took time.Duration) {
	const leastContext = 128
	context := pairs / float64(tokens)
	size := padded(int(context)-tokens/2, tokens, l.LeastChunk)
	context += float64(size-tokens) / 2
	l.chunks.observe(shape{magnitude(size), magnitude(int(context) / leastContext)}, vector{1, float64(size), float64(size) * context}, took.Seconds())
}

// Step is the size of a decode step.
type Step struct {
	Sequences, Context, Drafts int
	DraftPairs                 float64
}

// Step takes in a decode step.
func (l *Learner) Step(s Step, took time.Duration) {
	const leastContext = 128
	foreign := 0.0
	if l.AttendsWholeCache {
		foreign = foreignPairs(s.Sequences, s.Context)
	}
	l.steps.observe(shape{magnitude(s.Sequences), magnitude(s.Context / leastContext), magnitude(s.Drafts)},
		vector{1, float64(s.Sequences), float64(s.Context), float64(s.Drafts), s.DraftPairs, foreign}, took.Seconds())
}

// Sampling takes in the sampling of so many answers of one step.
func (l *Learner) Sampling(answers int, took time.Duration) {
	l.sampling.observe(shape{magnitude(answers)}, vector{float64(answers)}, took.Seconds())
}

// Export takes in a copy of so many tokens' KV out of the engine.
func (l *Learner) Export(tokens int, took time.Duration) {
	// A short block's time is mostly that of its call, and would make a token look slow.
	tokens = max(tokens, kvtransfer.BlockTokens)
	x := vector{float64(tokens)}
	if l.WholeState {
		x[1] = 1
	}
	l.exports.observe(shape{magnitude(tokens)}, x, took.Seconds())
}

// Import takes in a block's move into the engine.
func (l *Learner) Import(now time.Time, tokens int, took time.Duration) {
	l.imports.observe(now, tokens, took)
}

// Arrival takes in a block's way from the disk or from another worker.
func (l *Learner) Arrival(now time.Time, tokens int, a kvtransfer.Arrival) {
	switch a.Origin {
	case kvtransfer.Memory:
	case kvtransfer.Disk:
		l.disk.observe(now, tokens, a.Took)
	default:
		if l.links == nil {
			l.links = map[string]*pace{}
		}
		if l.links[a.Address] == nil && len(l.links) < maxLinks {
			l.links[a.Address] = new(pace)
		}
		if link := l.links[a.Address]; link != nil {
			link.observe(now, tokens, a.Took)
		}
	}
}

// Costs returns what has been learned so far.
func (l *Learner) Costs(now time.Time) *batonv1.Costs {
	chunk, step := l.chunks.weights, l.steps.weights
	assumed := float64(l.BlockBytes) / kvtransfer.BlockTokens / assumedBytesPerSecond
	if now.Sub(l.disk.at) > linkMemory {
		l.disk = pace{}
	}
	c := &batonv1.Costs{
		Chunk: chunk[0], ChunkToken: chunk[1], ChunkPair: chunk[2], LeastChunkTokens: int32(l.LeastChunk),
		Step: step[0], StepSequence: step[1], StepContextToken: step[2], StepDraft: step[3], StepDraftPair: step[4], StepForeignPair: step[5],
		SampleSequence: l.sampling.weights[0], ExportToken: l.exports.weights[0], ExportFixed: l.exports.weights[1],
		ImportToken: l.imports.or(0), DiskToken: l.disk.or(assumed), Links: map[string]float64{},
	}
	maps.DeleteFunc(l.links, func(_ string, link *pace) bool { return now.Sub(link.at) > linkMemory })
	var all pace
	for address, link := range l.links {
		c.Links[address] = link.or(assumed)
		all.tokens, all.seconds = all.tokens+link.tokens, all.seconds+link.seconds
	}
	c.LinkToken = all.or(assumed)
	return c
}
