package line

import (
	"context"
	"time"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/sched"
)

// Seat is a member's place in the line and in the engine. Once it has joined, only the worker's loop touches its exported fields.
type Seat struct {
	Urgency *batonv1.Urgency
	Sources []*batonv1.CacheSource
	// Hold is closed when the member is removed.
	Hold *kvtransfer.Hold

	Slot int
	// Cached counts the tokens whose KV is in the slot, and Saved those whose full blocks the store has had.
	Cached, Saved int
	// Broken is set if the slot cannot be trusted.
	Broken bool
	Tally  Tally

	// place changes under the line's lock.
	place sched.Place
	marks []uint64
	// expected is how much of its chain it counted on not having to compute.
	expected int
	feed     *feed
	// gathered is set once peers and the disk have been considered, and distrusts once a cached block was refused.
	gathered, distrusts bool

	// shown is under the line's lock.
	shown shown
}

func (s *Seat) seat() *Seat { return s } //nolint:unused // Called through a type parameter.

// Fed reports whether blocks are on their way to it.
func (s *Seat) Fed() bool { return s.feed != nil }

// Distrusts reports whether the engine has refused one of its blocks.
func (s *Seat) Distrusts() bool { return s.distrusts }

func (s *Seat) class() batonv1.Class {
	if class := s.Urgency.GetClass(); class != batonv1.Class_CLASS_UNSPECIFIED {
		return class
	}
	return batonv1.Class_CLASS_INTERACTIVE
}

func (s *Seat) batch() bool { return s.class() == batonv1.Class_CLASS_BATCH }

func (s *Seat) standing(settled bool) sched.Place {
	place := s.place
	place.Settled = settled
	return place
}

// shown is a member as of the latest turn.
type shown struct {
	seated, streaming bool
	wants, backlog    int
	// from is the first position of its backlog that it expects to compute itself.
	from, end int
}

// Tally is how a member came by its KV.
type Tally struct {
	// Computed counts the prompt tokens that this engine computed, and Disk and Peer those that came from there.
	Computed, Disk, Peer int
	// Loading is the time spent on cached blocks before the first chunk.
	Loading time.Duration
	// The start of its first chunk and the end of its latest, and when it last got KV in any way, or its slot.
	FirstChunk, LastChunk, Ready time.Time
	// Job is the latest block of a hand-off, without its data, and JobBytes all that were sent.
	Job      kvtransfer.Block
	JobBytes int
	// JobLag is how long after it was computed that block was imported.
	JobLag time.Duration
	// Importing is the time that the engine took for the blocks since it last waited for a job to compute.
	Importing time.Duration
	// Energy is that of this engine.
	Energy Energy
	// Abandoned says why a hand-off was given up, and Failures why cached blocks could not be had.
	Abandoned error
	Failures  []string

	// mostHits is set once a hand-off was cut short: what that job computed would later pass for cached.
	mostHits *int
}

// Hits says where those of so many first tokens were that no worker computed.
func (t *Tally) Hits(tokens int) *batonv1.CacheHits {
	cached, disk, peer := tokens-t.Computed, t.Disk, t.Peer
	if job := t.Job.Hits; t.Job.End > 0 {
		disk, peer = int(job.GetDiskTokens()), int(job.GetPeerTokens())
		cached -= t.Job.End - disk - peer - int(job.GetMemoryTokens())
	}
	if t.mostHits != nil {
		cached = min(cached, *t.mostHits)
	}
	cached = max(0, cached)
	peer = min(peer, cached)
	disk = min(disk, cached-peer)
	return &batonv1.CacheHits{MemoryTokens: int32(cached - disk - peer), DiskTokens: int32(disk), PeerTokens: int32(peer)}
}

// limitHits counts no more as cached than was there on joining, or among so many first tokens.
func (t *Tally) limitHits(onJoining, tokens int) {
	if hits := t.Hits(tokens); t.mostHits == nil {
		t.mostHits = new(max(onJoining, int(hits.GetMemoryTokens()+hits.GetDiskTokens()+hits.GetPeerTokens())))
	}
}

// maxFailures keeps a record short.
const maxFailures = 4

func (t *Tally) fail(err error) {
	if len(t.Failures) < maxFailures {
		t.Failures = append(t.Failures, err.Error())
	}
}

// Member is a sequence or a job. It embeds a Seat. Context, Begun and Shed are for any goroutine.
type Member interface {
	seat() *Seat
	// Context ends when nobody waits for the member any more.
	Context() context.Context
	// Begun is set once its request has had a seat. Before that, Shed may end it.
	Begun() bool
	Shed(error)
	// Gone members are removed.
	Gone() bool
	// Wants returns the KV space that it needs now, which is at least 1.
	Wants() int
	// Chain is the tokens whose KV it needs before it can go on. Needs is their count, also before they have arrived.
	Chain() kvtransfer.Chain
	Needs() int
	// PromptTokens is how many of them can be a prompt's.
	PromptTokens() int
	// Computes is set unless it waits for someone else's KV.
	Computes() bool
	// Streaming is set once it has a token.
	Streaming() bool
	// Settled says whether it keeps its seat against earlier deadlines of its class.
	Settled() bool
	// Leaving is called before its slot is cleared.
	Leaving()
}
