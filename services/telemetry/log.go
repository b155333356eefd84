package telemetry

import (
	"context"
	"io"
	"sync"
	"time"
)

const (
	logQueueBytes = 4 << 20
	// logPause gathers a burst of lines into one write.
	logPause = 5 * time.Millisecond
)

// LogQueue is a writer that never waits, so that a log which nobody reads holds up no request. It must be closed.
type LogQueue struct {
	posted, ended chan struct{}
	stop          context.CancelFunc

	mu      sync.Mutex
	queued  []byte
	dropped int
}

// NewLogQueue tells how many writes were dropped once out takes some again.
func NewLogQueue(out io.Writer, tell func(dropped int)) *LogQueue {
	ctx, stop := context.WithCancel(context.Background())
	q := &LogQueue{posted: make(chan struct{}, 1), ended: make(chan struct{}), stop: stop}
	go func() {
		defer close(q.ended)
		var lines []byte
		for last := false; !last; {
			select {
			case <-q.posted:
			case <-ctx.Done():
			}
			var dropped int
			last = ctx.Err() != nil
			lines, dropped = q.take(lines)
			if dropped > 0 {
				tell(dropped)
				last = false
			}
			// There is nowhere to report that the log has failed.
			_, _ = out.Write(lines)
			if ctx.Err() == nil {
				time.Sleep(logPause)
			}
		}
	}()
	return q
}

func (q *LogQueue) take(spare []byte) (lines []byte, dropped int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	lines, dropped, q.queued, q.dropped = q.queued, q.dropped, spare[:0], 0
	return lines, dropped
}

// Write queues all of p or none of it.
func (q *LogQueue) Write(p []byte) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.queued)+len(p) > logQueueBytes {
		q.dropped++
	} else {
		q.queued = append(q.queued, p...)
	}
	select {
	case q.posted <- struct{}{}:
	default:
	}
	return len(p), nil
}

// Close waits a short while for what is queued.
func (q *LogQueue) Close() {
	q.stop()
	select {
	case <-q.ended:
	case <-time.After(flushLimit):
	}
}
