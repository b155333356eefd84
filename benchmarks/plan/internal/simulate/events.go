package simulate

import (
	"container/heap"
	"math"
	"time"

	"github.com/baton/baton/services/policy/cost"
)

type event struct {
	at float64
	// order keeps the events of one moment in the order in which they were scheduled.
	order int
	do    func()
}

// clock is simulated time, in seconds, and the events that lie ahead.
type clock struct {
	now       float64
	events    eventHeap
	scheduled int
}

// schedule makes an event happen at a time. An event can be scheduled again once it has happened.
func (c *clock) schedule(at float64, e *event) {
	c.scheduled++
	e.at = at
	e.order = c.scheduled
	heap.Push(&c.events, e)
}

// next returns the time of the earliest event, or +Inf if there is none.
func (c *clock) next() float64 {
	if len(c.events) == 0 {
		return math.Inf(1)
	}
	return c.events[0].at
}

// advance moves on to the earliest event, and makes it happen.
func (c *clock) advance() {
	e, _ := heap.Pop(&c.events).(*event)
	c.now = e.at
	e.do()
}

// time returns the present in the form that the scheduler and the block store take.
func (c *clock) time() time.Time { return time.Unix(0, 0).Add(cost.Duration(c.now)) }

type eventHeap []*event

func (h eventHeap) Len() int      { return len(h) }
func (h eventHeap) Swap(i, j int) { h[i], h[j] = h[j], h[i] }

func (h eventHeap) Less(i, j int) bool {
	a, b := h[i], h[j]
	return a.at < b.at || a.at == b.at && a.order < b.order
}

func (h *eventHeap) Push(x any) {
	e, _ := x.(*event)
	*h = append(*h, e)
}

func (h *eventHeap) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
