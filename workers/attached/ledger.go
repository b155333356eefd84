package attached

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/policy/sched"
	"github.com/baton/baton/workers/internal/line"
)

// entry is one request on this worker. Once it has joined, the worker's lock guards it.
type entry struct {
	urgency *batonv1.Urgency
	chain   kvtransfer.Chain
	// slots is one for each answer, and reserved the KV space that all need for now.
	slots, prompt, reserved int
	// computes is set if this server prefills it, and resumed if another worker began it.
	computes, resumed bool

	place sched.Place
	// seat is closed, and seated set, when the server may be asked.
	seat   chan struct{}
	seated time.Time
	// cached is the guess at the server's cache, and seconds the prefill that this leaves.
	cached  int
	seconds float64
	marks   []uint64
	// alone is set if no other prompt was being computed when it was seated, so that its time is its own.
	alone     bool
	generated int
}

func (e *entry) pending() bool { return e.generated == 0 }

func (e *entry) prefilling() bool { return e.computes && e.pending() && !e.seated.IsZero() }

// join takes in an entry, which must leave. One that was resumed is taken in by a full or draining worker too.
func (w *Worker) join(e *entry) error {
	if err := line.CheckDraining(w.config.Draining, e.resumed); err != nil {
		return err
	}
	e.cached, e.seat, e.slots = w.Sent.Reach(e.chain, 0, len(e.chain.Tokens())), make(chan struct{}), min(e.slots, int(w.capacity.GetSlots()))
	defer w.config.Changed()
	w.mu.Lock()
	defer w.mu.Unlock()
	waiting := 0
	for _, other := range w.entries {
		if other.seated.IsZero() {
			waiting++
		}
	}
	if err := line.CheckRoom(len(w.entries), waiting, e.resumed); err != nil {
		return err
	}
	if e.computes {
		e.seconds = cost.PrefillTime(w.learner.Costs(time.Now()), e.cached, e.prompt, int(w.capacity.GetBatchTokens()))
		e.marks = route.Marks(e.chain, e.cached)
		w.totals.Prompts, w.totals.PrefillSeconds = w.totals.GetPrompts()+1, w.totals.GetPrefillSeconds()+e.seconds
	}
	if class := int(e.urgency.GetClass()) - 1; class >= 0 && class < len(w.totals.GetRequests()) {
		w.totals.Requests[class]++
	}
	due := sched.Due(e.urgency.GetTtftLeft().AsDuration().Seconds(), e.seconds)
	e.place = sched.Place{Due: time.Now().Add(cost.Duration(due)), Batch: e.urgency.GetClass() == batonv1.Class_CLASS_BATCH}
	w.entries = append(w.entries, e)
	w.seatNext()
	return nil
}

func (w *Worker) leave(e *entry) {
	defer w.config.Changed()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.entries = slices.DeleteFunc(w.entries, func(other *entry) bool { return other == e })
	w.seatNext()
}

// seatNext gives the free slots away by deadline. Nobody is preempted, since the server cannot be told to.
func (w *Worker) seatNext() {
	free, waiting, places := int(w.capacity.GetSlots()), []*entry(nil), []*sched.Place(nil)
	for _, e := range w.entries {
		if e.seated.IsZero() {
			waiting, places = append(waiting, e), append(places, &e.place)
		} else {
			free -= e.slots
		}
	}
	sched.Promote(time.Now(), places)
	slices.SortStableFunc(waiting, func(a, b *entry) int { return sched.Ahead(a.place, b.place) })
	for _, e := range waiting {
		free -= e.slots
		if free < 0 {
			return
		}
		e.alone = !slices.ContainsFunc(w.entries, (*entry).prefilling)
		e.seated = time.Now()
		close(e.seat)
	}
}

func (e *entry) awaitSeat(ctx context.Context) error {
	select {
	case <-e.seat:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Report answers at once.
func (w *Worker) Report() (*batonv1.Load, *batonv1.Work) {
	w.mu.Lock()
	defer w.mu.Unlock()
	load, work := new(batonv1.Load), &batonv1.Work{Totals: proto.CloneOf(w.totals)}
	var reserved int64
	underWay := true
	for _, e := range w.entries {
		wants := int64(e.reserved + e.generated)
		if e.seated.IsZero() {
			load.Waiting, work.WaitingKvTokens = load.GetWaiting()+int32(e.slots), work.GetWaitingKvTokens()+wants
		} else {
			load.Running, reserved = load.GetRunning()+int32(e.slots), reserved+wants
		}
		if !e.pending() {
			work.Streams, work.ContextTokens = work.GetStreams()+int32(e.slots), work.GetContextTokens()+int64(e.slots*e.prompt+e.generated)
			work.Itl = line.Tighter(work.GetItl(), e.urgency)
			continue
		}
		seconds := e.seconds
		if e.prefilling() && underWay {
			seconds, underWay = max(seconds-time.Since(e.seated).Seconds(), seconds/10), false
		}
		if e.computes {
			load.BacklogTokens += int32(e.prompt - e.cached)
		}
		work.Pending = append(work.Pending, &batonv1.Pending{Ticket: e.urgency.GetTicket(), Due: float32(time.Until(e.place.Due).Seconds()), Seconds: float32(seconds), Marks: e.marks})
	}
	// The server knows of shared prefixes and of others' requests, but its reading is late.
	space := int64(w.capacity.GetKvTokens())
	if usage := w.reading.Load().KvUsageRatio; usage != nil && len(w.entries) > 0 {
		reserved = max(reserved, int64(*usage*float64(space)))
	}
	load.ReservedKvTokens = int32(min(reserved, space))
	line.Order(work.GetPending())
	return load, work
}
