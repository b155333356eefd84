package line

import (
	"context"
	"fmt"
	"time"

	"github.com/baton/baton/kvtransfer"
)

// feed is blocks that a goroutine gets for one member, in order, while the loop goes on.
type feed struct {
	blocks  *kvtransfer.Queue
	cancel  context.CancelFunc
	handoff bool
	started time.Time
	// over is closed when no more blocks will come, after the outcome is set.
	over chan struct{}
	outcome
}

// outcome is what went wrong with a feed.
type outcome struct {
	// missed are failures to get cached blocks, and abandoned that of a hand-off.
	missed    []error
	abandoned error
}

func (l *Line[M]) startFeed(m M, handoff bool, fill func(context.Context, *kvtransfer.Queue) outcome) {
	ctx, cancel := context.WithCancel(m.Context())
	f := &feed{blocks: m.seat().Hold.NewQueue(), cancel: cancel, handoff: handoff, started: time.Now(), over: make(chan struct{})}
	m.seat().feed, m.seat().gathered = f, true
	l.feeds.Go(func() {
		f.outcome = fill(ctx, f.blocks)
		close(f.over)
		l.Wake.Raise()
	})
}

// endFeed leaves what has not arrived to the store and to local prefill.
func (s *Seat) endFeed() {
	if s.feed != nil {
		s.feed.cancel()
		s.feed.blocks.Close()
		s.feed = nil
	}
}

// Feed starts to gather what the disk and peers have for newly seated members, and imports
// what has arrived, up to so many bytes.
func (l *Line[M]) Feed(seated []M, budget int) (did bool) {
	for _, m := range seated {
		s := m.seat()
		if !s.gathered && m.Computes() && len(m.Chain().Tokens()) > 0 {
			l.gather(m)
		}
		for s.feed != nil && !m.Gone() && budget > 0 {
			size, progressed := l.importNext(s, m.Needs())
			if !progressed {
				break
			}
			budget, did = budget-size, true
		}
	}
	return did
}

func (l *Line[M]) importNext(s *Seat, needs int) (size int, progressed bool) {
	f, t := s.feed, &s.Tally
	// Looked at before the queue, so that every block that did arrive is used.
	over := false
	select {
	case <-f.over:
		over = true
	default:
	}
	block, ok := f.blocks.Peek()
	if !ok {
		if over {
			for _, err := range f.missed {
				t.fail(err)
			}
			t.Abandoned = f.abandoned
			l.finishFeed(s)
		}
		return 0, over
	}
	if block.Origin == kvtransfer.Job && block.Computed.After(t.Ready) {
		t.Importing = 0
	}
	if err := l.importBlock(s, block.Extent, block.Data); err != nil {
		l.finishFeed(s)
		if f.handoff {
			t.Abandoned = err
		} else {
			t.fail(err)
		}
		l.Store.Forget(block.Key)
		return len(block.Data), true
	}
	f.blocks.Pop()
	l.Engine.Arrived(block)
	t.count(block)
	// A hand-off that failed after its last block has nothing to tell.
	if s.Cached == needs && f.handoff {
		l.finishFeed(s)
	}
	return len(block.Data), true
}

func (l *Line[M]) finishFeed(s *Seat) {
	if t := &s.Tally; !s.feed.handoff && t.FirstChunk.IsZero() {
		t.Ready = time.Now()
		t.Loading += t.Ready.Sub(s.feed.started)
	}
	s.endFeed()
}

func (t *Tally) count(b kvtransfer.Block) {
	switch b.Origin {
	case kvtransfer.Memory:
	case kvtransfer.Disk:
		t.Disk += b.Tokens()
	case kvtransfer.Peer:
		t.Peer += b.Tokens()
	case kvtransfer.Job:
		t.Job, t.JobBytes, t.JobLag = b, t.JobBytes+b.WireBytes, max(0, t.Ready.Sub(b.Computed))
		t.Job.Data = nil
	}
}

func (l *Line[M]) importBlock(s *Seat, block kvtransfer.Extent, data []byte) error {
	started := time.Now()
	if err := l.Engine.Import(s.Slot, block.Start, block.End, data); err != nil {
		s.distrusts = true
		return fmt.Errorf("import KV: %w", err)
	}
	if s.Saved == block.Start && block.Tokens() == kvtransfer.BlockTokens {
		s.Saved = block.End
	}
	s.Cached, s.Tally.Ready = block.End, time.Now()
	s.Tally.Importing += s.Tally.Ready.Sub(started)
	return nil
}
