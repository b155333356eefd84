package kvload

import (
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// maxFailures keeps a request's record short.
const maxFailures = 4

// Stats says where a sequence's KV came from and how long that took, for the request's record.
type Stats struct {
	// Computed counts the prompt tokens that this worker's engine computed.
	Computed int
	// FirstChunk is the start of the sequence's first prefill chunk on this worker, and LastChunk the end of its latest.
	FirstChunk, LastChunk time.Time
	// LastGrowth is when the sequence last got KV in any way, or else when it got its slot.
	LastGrowth time.Time
	// Loading is the time spent on cached blocks before the first chunk.
	Loading time.Duration
	// Importing is the engine's time for importing blocks, since it last had to wait for a prefill worker to compute one.
	Importing time.Duration
	HandOff   HandOffStats
	// Failures say why cached blocks could not be read or saved.
	Failures []string

	diskTokens, peerTokens int
	// maxHits is set once a hand-off was cut short. The blocks that its job computed would otherwise later pass for cache hits.
	maxHits *int
}

// HandOffStats describes the blocks from a prefill worker. It is zero if none came.
type HandOffStats struct {
	// Progress is the job's, as of the latest block. That block ends at End, and was sent in the format Wire.
	kvtransfer.Progress
	End  int
	Wire kvtransfer.Format
	// Bytes counts all blocks, as they were sent.
	Bytes int
	// Lag is how long after it was computed the latest block was imported.
	Lag time.Duration
}

// Hits says how many of the first so many tokens no worker computed, and which tier they came from.
func (s *Stats) Hits(tokens int) *batonv1.CacheHits {
	cached := tokens - s.Computed
	disk, peer := s.diskTokens, s.peerTokens
	if s.HandOff.End > 0 {
		job := s.HandOff.Hits
		disk = int(job.GetDiskTokens())
		peer = int(job.GetPeerTokens())
		computedByJob := s.HandOff.End - total(job)
		cached -= computedByJob
	}
	if s.maxHits != nil {
		cached = min(cached, *s.maxHits)
	}
	cached = max(0, cached)
	peer = min(peer, cached)
	disk = min(disk, cached-peer)
	return &batonv1.CacheHits{MemoryTokens: int32(cached - disk - peer), DiskTokens: int32(disk), PeerTokens: int32(peer)}
}

func total(hits *batonv1.CacheHits) int {
	return int(hits.GetMemoryTokens() + hits.GetDiskTokens() + hits.GetPeerTokens())
}

// AddChunk takes in a prefill chunk that has just ended, of which so many tokens were the prompt's.
func (s *Stats) AddChunk(started time.Time, promptTokens int) {
	s.Computed += promptTokens
	if s.FirstChunk.IsZero() {
		s.FirstChunk = started
	}
	s.LastChunk = time.Now()
	s.LastGrowth = s.LastChunk
}

// capHits limits later hits to those expected at arrival, or those among the first so many tokens if that is more.
func (s *Stats) capHits(expected, tokens int) {
	if s.maxHits == nil {
		s.maxHits = new(max(expected, total(s.Hits(tokens))))
	}
}

func (s *Stats) addLoading(since time.Time) {
	if s.FirstChunk.IsZero() {
		s.Loading += time.Since(since)
	}
}

func (s *Stats) addFailure(err error) {
	if len(s.Failures) < maxFailures {
		s.Failures = append(s.Failures, err.Error())
	}
}

// beforeImport restarts Importing if the engine had to wait for this block, since the earlier imports then delayed nothing.
func (s *Stats) beforeImport(b kvtransfer.Block) {
	if b.Origin == kvtransfer.Job && b.Computed.After(s.LastGrowth) {
		s.Importing = 0
	}
}

func (s *Stats) afterImport(b kvtransfer.Block) {
	switch b.Origin {
	case kvtransfer.Memory:
	case kvtransfer.Disk:
		s.diskTokens += b.Tokens()
	case kvtransfer.Peer:
		s.peerTokens += b.Tokens()
	case kvtransfer.Job:
		s.HandOff = HandOffStats{
			Progress: b.Progress, End: b.End, Wire: b.Wire, Bytes: s.HandOff.Bytes + b.WireBytes, Lag: max(0, s.LastGrowth.Sub(b.Computed)),
		}
	}
}
