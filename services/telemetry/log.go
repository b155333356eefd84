package telemetry

import (
	"context"
	"io"
	"sync"
	"time"
)

const (
	logQueueBytes = 4 << 20
	// logBatchDelay is a pause after each write, which gathers a burst of lines into the next write.
	logBatchDelay = 5 * time.Millisecond
)

// LogQueue is an io.Writer that never blocks, so that a log which nobody reads cannot stall a request.
// It drops writes while its buffer is full. The caller must close it.
type LogQueue struct {
	wake  chan struct{} // signalled by each Write
	ended chan struct{} // closed when the flushing goroutine has returned
	stop  context.CancelFunc

	mu      sync.Mutex
	queued  []byte
	dropped int
}

// NewLogQueue returns a queue that writes to out. Once out accepts data again after writes were dropped,
// the queue calls onDropped with their number. onDropped may write to the queue.
func NewLogQueue(out io.Writer, onDropped func(count int)) *LogQueue {
	ctx, stop := context.WithCancel(context.Background())
	q := &LogQueue{wake: make(chan struct{}, 1), ended: make(chan struct{}), stop: stop}
	go q.flushLoop(ctx, out, onDropped)
	return q
}

func (q *LogQueue) flushLoop(ctx context.Context, out io.Writer, onDropped func(count int)) {
	defer close(q.ended)
	var lines []byte
	for {
		select {
		case <-q.wake:
		case <-ctx.Done():
		}
		closing := ctx.Err() != nil
		var dropped int
		lines, dropped = q.take(lines)
		if dropped > 0 {
			onDropped(dropped)
		}
		// There is nowhere to report that the log has failed.
		_, _ = out.Write(lines)
		// After drops, one more round writes what onDropped logged.
		if closing && dropped == 0 {
			return
		}
		if ctx.Err() == nil {
			time.Sleep(logBatchDelay)
		}
	}
}

// take empties the queue, and reuses spare as its next buffer.
func (q *LogQueue) take(spare []byte) (lines []byte, dropped int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	lines = q.queued
	dropped = q.dropped
	q.queued = spare[:0]
	q.dropped = 0
	return lines, dropped
}

// Write queues all of p, or drops all of p. It reports success either way.
func (q *LogQueue) Write(p []byte) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.queued)+len(p) > logQueueBytes {
		q.dropped++
	} else {
		q.queued = append(q.queued, p...)
	}
	select {
	case q.wake <- struct{}{}:
	default:
	}
	return len(p), nil
}

// Close waits for the queued lines to be written, but no longer than flushTimeout.
func (q *LogQueue) Close() {
	q.stop()
	select {
	case <-q.ended:
	case <-time.After(flushTimeout):
	}
}
