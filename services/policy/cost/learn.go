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
	// speedExpiry is how long a measured speed is believed, so that a link or a disk that was slow once gets tried again.
	speedExpiry = 5 * time.Minute
	maxLinks    = 32
	// speedWindow is about how many tokens a speed is averaged over.
	speedWindow = 512 * kvtransfer.BlockTokens
	// contextBucket is the context length below which calls count as being of one shape.
	contextBucket = 128
)

// Learner fits a cost model to one worker's measurements.
type Learner struct {
	// These come from the engine's Info.
	ChunkTile, BlockBytes int
	CheckpointSize        kvtransfer.CheckpointSize
	AttendsWholeCache     bool

	chunks, steps, exports, sampling regression
	imports, disk                    tokenTime
	// links are by the sender's address.
	links       map[string]*tokenTime
	checkpoints checkpointTimes
}

// checkpointTimes are the times of one checkpoint. In disk and link, it counts as a block's tokens.
type checkpointTimes struct {
	copy       float64
	disk, link tokenTime
}

// tokenTime is a moving average of the seconds that one token's KV takes to move.
type tokenTime struct {
	tokens, seconds float64
	updated         time.Time
}

func (t *tokenTime) observe(now time.Time, tokens int, took time.Duration) {
	decay := speedWindow / (speedWindow + float64(tokens))
	if t.expired(now) {
		decay = 0
	}
	// A partial block's time is mostly that of its message, and would make a token look slow.
	t.tokens = t.tokens*decay + float64(max(tokens, kvtransfer.BlockTokens))
	t.seconds = t.seconds*decay + took.Seconds()
	t.updated = now
}

func (t *tokenTime) expired(now time.Time) bool { return now.Sub(t.updated) > speedExpiry }

// or returns the average, or an assumed value if nothing has been measured.
func (t *tokenTime) or(assumed float64) float64 {
	if t.tokens == 0 {
		return assumed
	}
	return t.seconds / t.tokens
}

// magnitude groups sizes by powers of two.
func magnitude(n int) int { return bits.Len(uint(n)) }

// Chunk takes in a prefill call of so many tokens, with its attention work as Pairs gives it.
func (l *Learner) Chunk(tokens int, pairs float64, took time.Duration) {
	// context is what the chunk's middle token attends to.
	context := pairs / float64(tokens)
	size := padded(int(context)-tokens/2, tokens, l.ChunkTile)
	context += float64(size-tokens) / 2
	features := vector{1, float64(size), float64(size) * context}
	l.chunks.observe(shape{magnitude(size), magnitude(int(context) / contextBucket)}, features, took.Seconds())
}

// Step is the size of a decode step.
type Step struct {
	Sequences, Context, Drafts int
	// DraftPairs is the attention work of the draft tokens.
	DraftPairs float64
}

// Step takes in a decode step.
func (l *Learner) Step(s Step, took time.Duration) {
	masked := 0.0
	if l.AttendsWholeCache {
		masked = maskedPairs(s.Sequences, s.Context)
	}
	features := vector{1, float64(s.Sequences), float64(s.Context), float64(s.Drafts), s.DraftPairs, masked}
	l.steps.observe(shape{magnitude(s.Sequences), magnitude(s.Context / contextBucket), magnitude(s.Drafts)}, features, took.Seconds())
}

// Sampling takes in the sampling of so many choices of one step.
func (l *Learner) Sampling(choices int, took time.Duration) {
	l.sampling.observe(shape{magnitude(choices)}, vector{float64(choices)}, took.Seconds())
}

// Export takes in a copy of so many tokens' KV out of the engine.
func (l *Learner) Export(tokens int, took time.Duration) {
	// A partial block's time is mostly that of its call, and would make a token look slow.
	tokens = max(tokens, kvtransfer.BlockTokens)
	l.exports.observe(shape{magnitude(tokens)}, vector{float64(tokens)}, took.Seconds())
}

// CheckpointCopy takes in a copy of a checkpoint out of the engine, or into it. One slow copy counts for little,
// because a worker that takes copies to be too slow makes none, and would never learn better.
func (l *Learner) CheckpointCopy(took time.Duration) {
	const weight, mostGrowth = 0.2, 3
	seconds := took.Seconds()
	if known := l.checkpoints.copy; known > 0 {
		seconds = known + weight*(min(seconds, mostGrowth*known)-known)
	}
	l.checkpoints.copy = seconds
}

// Import takes in a copy of so many tokens' KV into the engine.
func (l *Learner) Import(now time.Time, tokens int, took time.Duration) {
	l.imports.observe(now, tokens, took)
}

// Arrival takes in a block's transfer from the disk or from another worker. A checkpoint has 0 tokens.
func (l *Learner) Arrival(now time.Time, tokens int, a kvtransfer.Arrival) {
	switch {
	case a.Origin == kvtransfer.Memory:
	case a.Origin == kvtransfer.Disk && tokens == 0:
		l.checkpoints.disk.observe(now, tokens, a.Took)
	case a.Origin == kvtransfer.Disk:
		l.disk.observe(now, tokens, a.Took)
	case tokens == 0:
		l.checkpoints.link.observe(now, tokens, a.Took)
	default:
		if l.links == nil {
			l.links = map[string]*tokenTime{}
		}
		if l.links[a.Address] == nil && len(l.links) < maxLinks {
			l.links[a.Address] = new(tokenTime)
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
	for _, speed := range []*tokenTime{&l.disk, &l.checkpoints.disk, &l.checkpoints.link} {
		if speed.expired(now) {
			*speed = tokenTime{}
		}
	}
	const typicalPosition = 2048
	assumedForCheckpoint := float64(l.CheckpointSize.At(typicalPosition)) / kvtransfer.BlockTokens / assumedBytesPerSecond
	c := &batonv1.Costs{
		Chunk: chunk[0], ChunkToken: chunk[1], ChunkPair: chunk[2], LeastChunkTokens: int32(l.ChunkTile),
		Step: step[0], StepSequence: step[1], StepContextToken: step[2], StepDraft: step[3], StepDraftPair: step[4], StepForeignPair: step[5],
		SampleSequence: l.sampling.weights[0], ExportToken: l.exports.weights[0], CheckpointCopy: l.checkpoints.copy,
		CheckpointDisk: kvtransfer.BlockTokens * l.checkpoints.disk.or(assumedForCheckpoint),
		CheckpointLink: kvtransfer.BlockTokens * l.checkpoints.link.or(assumedForCheckpoint),
		ImportToken:    l.imports.or(0), DiskToken: l.disk.or(assumed), Links: map[string]float64{},
	}
	maps.DeleteFunc(l.links, func(_ string, link *tokenTime) bool { return link.expired(now) })
	var all tokenTime
	for address, link := range l.links {
		c.Links[address] = link.or(assumed)
		all.tokens += link.tokens
		all.seconds += link.seconds
	}
	c.LinkToken = all.or(assumed)
	return c
}
