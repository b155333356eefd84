package observe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/policy"
)

// The values of WorkerEvent.kind.
const (
	joined       = "joined"
	restarted    = "restarted"
	draining     = "draining"
	stopped      = "stopped"
	unresponsive = "unresponsive"
	lost         = "lost"
	died         = "died"
	recovered    = "recovered"
	throttled    = "throttled"
	borrowed     = "borrowed"
)

const (
	// keptEvents is for borrowed roles, and again for all other events, since the former can be frequent.
	keptEvents = 200
	// keptGone is how many workers are remembered after they have left.
	keptGone = 256
	// namedRequests is how many request ids an event has.
	namedRequests = 20
	// noticeTime is how long before an event a request may have felt it. A silent worker is dropped only after five heartbeats.
	noticeTime = 6 * time.Second
	// deathTime is how soon after a failed call a death must be known, for the two to be one event.
	deathTime = 2 * time.Second
	// borrowPause is the shortest pause that makes two events of a worker's borrowing.
	borrowPause = 10 * time.Second
)

// Departure is how a worker left.
type Departure string

// The departures.
const (
	Stopped Departure = stopped
	Died    Departure = died
	Lost    Departure = lost
)

// Fleet follows the workers: what happens to them, and what their queues wait for. It is safe for concurrent use.
// Its exported methods do nothing if it is nil.
type Fleet struct {
	// label bounds the names of models.
	label func(model string) string

	mu sync.Mutex
	// live is by incarnation.
	live            map[string]*watchedWorker
	gone            ring[*watchedWorker]
	events, borrows ring[*batonv1.WorkerEvent]
	byModel         map[string]*modelState
}

// watchedWorker is one incarnation of a worker.
type watchedWorker struct {
	*batonv1.Worker
	model     *modelState
	canDecode bool
	// queues is what the worker's latest report adds to its model's.
	queues classQueues
	// trouble is the event that makes requests leave the worker. It and the next two are nil while there is no such event.
	trouble, throttling *batonv1.WorkerEvent
	// borrowing is the latest such event, which may have ended.
	borrowing *batonv1.WorkerEvent
	// leavers left the worker before any trouble was known.
	leavers []leaver
}

// leaver is a request that left a worker before it was done there.
type leaver struct {
	id     string
	at     time.Time
	failed bool
}

// classQueues has the queues as each class meets them, the most urgent first.
type classQueues [batonv1.Class_CLASS_BATCH]policy.Queues

// modelState is what the workers of one model have in common.
type modelState struct {
	// current is the sum of the workers' queues, and total is that sum's integral over time, up to updated.
	current, total classQueues
	updated        time.Time
	// lastLeft is when a worker last left.
	lastLeft time.Time
}

func (m *modelState) advance(now time.Time) {
	for i := range m.total {
		m.total[i].Add(m.current[i], now.Sub(m.updated).Seconds())
	}
	m.updated = now
}

func (w *watchedWorker) setQueues(queues classQueues) {
	w.model.advance(time.Now())
	for i := range queues {
		w.model.current[i].Add(w.queues[i], -1)
		w.model.current[i].Add(queues[i], 1)
	}
	w.queues = queues
}

func newFleet(label func(string) string) *Fleet {
	return &Fleet{
		label: label, live: map[string]*watchedWorker{}, gone: ring[*watchedWorker]{size: keptGone}, byModel: map[string]*modelState{},
		events: ring[*batonv1.WorkerEvent]{size: keptEvents}, borrows: ring[*batonv1.WorkerEvent]{size: keptEvents},
	}
}

// with calls change under the lock, if the worker is live.
func (f *Fleet) with(w *batonv1.Worker, change func(*watchedWorker)) {
	if f == nil {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if watched := f.live[w.GetIncarnation()]; watched != nil {
		change(watched)
	}
}

// begin adds an event that lasts until end is called on it.
func (f *Fleet) begin(w *watchedWorker, kind, cause string) *batonv1.WorkerEvent {
	e := &batonv1.WorkerEvent{At: timestamppb.Now(), Worker: w.GetId(), Role: w.GetRole(), Model: w.GetModel(), Kind: kind, Cause: cause}
	if kind == borrowed {
		f.borrows.add(e)
	} else {
		f.events.add(e)
	}
	return e
}

// mark adds an event without a duration.
func (f *Fleet) mark(w *watchedWorker, kind, cause string) {
	e := f.begin(w, kind, cause)
	e.Ended = e.GetAt()
}

func end(events ...*batonv1.WorkerEvent) {
	for _, e := range events {
		if e != nil && e.GetEnded() == nil {
			e.Ended = timestamppb.Now()
		}
	}
}

func (f *Fleet) beginTrouble(w *watchedWorker, kind, cause string) {
	end(w.trouble)
	w.trouble = f.begin(w, kind, cause)
	for _, l := range w.leavers {
		if time.Since(l.at) < noticeTime {
			addLeaver(w.trouble, l)
		}
	}
	w.leavers = nil
}

func addLeaver(e *batonv1.WorkerEvent, l leaver) {
	if l.failed {
		e.FailedRequests++
	} else {
		e.MovedRequests++
	}
	nameRequest(e, l.id)
}

func nameRequest(e *batonv1.WorkerEvent, id string) {
	if len(e.GetRequestIds()) < namedRequests && !slices.Contains(e.GetRequestIds(), id) {
		e.RequestIds = append(e.RequestIds, id)
	}
}

// lastGone returns the latest of the workers that have left and that match, or nil.
func (f *Fleet) lastGone(matches func(*watchedWorker) bool) *watchedWorker {
	for _, w := range slices.Backward(f.gone.appendTo(nil)) {
		if matches(w) {
			return w
		}
	}
	return nil
}

// Joined takes a worker that has become warm.
func (f *Fleet) Joined(worker *batonv1.Worker, canDecode bool) {
	if f == nil {
		return
	}
	model := f.label(worker.GetModel())
	f.mu.Lock()
	defer f.mu.Unlock()
	before := f.lastGone(func(other *watchedWorker) bool { return other.GetId() == worker.GetId() })
	isSameProcess := before != nil && before.GetIncarnation() == worker.GetIncarnation()
	if isSameProcess && before.trouble.GetKind() == died && time.Since(before.trouble.GetAt().AsTime()) < deathTime {
		// A process's last report can arrive after the news of its death.
		return
	}
	if f.byModel[model] == nil {
		f.byModel[model] = &modelState{updated: time.Now()}
	}
	w := &watchedWorker{Worker: worker, model: f.byModel[model], canDecode: canDecode}
	f.live[worker.GetIncarnation()] = w
	if before != nil {
		end(before.trouble)
	}
	switch {
	case before == nil && worker.GetRestarts() == 0:
		f.mark(w, joined, "")
	case isSameProcess:
		f.mark(w, recovered, "the same process is ready again")
	case worker.GetLastError() == "":
		f.mark(w, restarted, "a new process has its id")
	default:
		f.mark(w, restarted, fmt.Sprintf("restart %d, after %s", worker.GetRestarts(), worker.GetLastError()))
		// Only the very next process tells how the old one ended.
		if before != nil && before.trouble.GetKind() == died && worker.GetRestarts() == before.GetRestarts()+1 {
			before.trouble.Cause = worker.GetLastError()
		}
	}
}

// Reported takes a warm worker's latest description and work, which must not be changed later.
func (f *Fleet) Reported(worker *batonv1.Worker, work *batonv1.Work) {
	f.with(worker, func(w *watchedWorker) {
		w.Worker = worker
		var queues classQueues
		for i, class := range policy.Classes() {
			queues[i] = policy.QueuesOf(worker, work, class)
		}
		w.setQueues(queues)
		if reason := worker.GetDraining(); reason != "" && w.trouble.GetKind() != draining {
			f.beginTrouble(w, draining, reason)
		}
		if worker.GetLoad().GetBorrowed() > 0 {
			f.borrow(w)
		} else {
			end(w.borrowing)
		}
		i := slices.IndexFunc(worker.GetGpus(), (*batonv1.GPU).GetThrottled)
		if i < 0 {
			end(w.throttling)
			w.throttling = nil
		} else if gpu := worker.GetGpus()[i]; w.throttling == nil {
			w.throttling = f.begin(w, throttled, gpu.GetName()+": "+strings.Join(gpu.GetThrottleReasons(), ", "))
		}
	})
}

// borrow notes that a worker is running the other role's phase.
func (f *Fleet) borrow(w *watchedWorker) {
	if e := w.borrowing; e != nil && (e.GetEnded() == nil || time.Since(e.GetEnded().AsTime()) < borrowPause) {
		e.Ended = nil
		return
	}
	cause := "it took prefill jobs, since no prefill worker could do them at less cost"
	if w.GetRole() == roles.Prefill {
		cause = "it took streams, since no decode worker could run them at less cost"
	}
	w.borrowing = f.begin(w, borrowed, cause)
}

// Unreachable takes a worker to which a call did not get through. The reason must hold nothing of a prompt.
func (f *Fleet) Unreachable(worker *batonv1.Worker, reason error) {
	f.with(worker, func(w *watchedWorker) {
		// The worker's last report no longer tells what its requests wait for.
		w.setQueues(classQueues{})
		cause := status.Convert(reason).Message()
		if rpc.FellSilent(reason) || errors.Is(reason, context.DeadlineExceeded) || status.Code(reason) == codes.DeadlineExceeded {
			cause = "it does not answer pings, so it is frozen or cut off"
		}
		if w.trouble == nil {
			f.beginTrouble(w, unresponsive, cause)
		}
	})
}

// Reachable takes a worker that has answered again.
func (f *Fleet) Reachable(worker *batonv1.Worker) {
	f.with(worker, func(w *watchedWorker) {
		if w.trouble.GetKind() == unresponsive {
			end(w.trouble)
			w.trouble = nil
			f.mark(w, recovered, "it answers again")
		}
	})
}

// Left takes a worker that the gateway has dropped. It ignores one that was not warm.
func (f *Fleet) Left(worker *batonv1.Worker, how Departure, cause string) {
	f.with(worker, func(w *watchedWorker) {
		delete(f.live, w.GetIncarnation())
		f.gone.add(w)
		w.setQueues(classQueues{})
		w.model.lastLeft = time.Now()
		end(w.borrowing, w.throttling)
		switch {
		case how == Stopped:
			end(w.trouble)
			f.mark(w, stopped, cause)
		case how == Died && w.trouble.GetKind() == unresponsive && time.Since(w.trouble.GetAt().AsTime()) < deathTime:
			w.trouble.Kind = died
			w.trouble.Cause = cause
		default:
			f.beginTrouble(w, string(how), cause)
		}
	})
}

// requestLeft notes a request that went on elsewhere or failed, and reports whether the worker is known to be in trouble.
// Requests often notice trouble before the registry does.
func (f *Fleet) requestLeft(worker *batonv1.Worker, l leaver) (inTrouble bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	w := f.live[worker.GetIncarnation()]
	if w == nil {
		w = f.lastGone(func(other *watchedWorker) bool { return other.GetIncarnation() == worker.GetIncarnation() })
	}
	switch {
	case w == nil:
	case w.trouble != nil:
		addLeaver(w.trouble, l)
	default:
		const maxLeavers = 1024
		w.leavers = slices.DeleteFunc(w.leavers, func(old leaver) bool { return l.at.Sub(old.at) > noticeTime })
		if len(w.leavers) < maxLeavers {
			w.leavers = append(w.leavers, l)
		}
	}
	return w != nil && w.trouble != nil
}

// requestBorrowed notes a request that was given to a worker of the other role.
func (f *Fleet) requestBorrowed(worker *batonv1.Worker, id string) {
	f.with(worker, func(w *watchedWorker) {
		f.borrow(w)
		nameRequest(w.borrowing, id)
	})
}

// requestReturned notes a stream that moved back from a borrowed worker.
func (f *Fleet) requestReturned(worker *batonv1.Worker, id string) {
	f.with(worker, func(w *watchedWorker) {
		if w.borrowing != nil {
			addLeaver(w.borrowing, leaver{id: id})
		}
	})
}

// queuesSoFar returns the integral of a model's queues. The difference of two results is what a request met between them.
func (f *Fleet) queuesSoFar(model string, class policy.Class, now time.Time) policy.Queues {
	f.mu.Lock()
	defer f.mu.Unlock()
	m := f.byModel[model]
	if m == nil || class.Proto() == batonv1.Class_CLASS_UNSPECIFIED {
		return policy.Queues{}
	}
	m.advance(now)
	return m.total[class.Proto()-1]
}

// workersOf returns the live workers of a model, or of all if it is empty, sorted by id.
func (f *Fleet) workersOf(model string) (workers []*batonv1.Worker) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, w := range f.live {
		if model == "" || w.GetModel() == model {
			workers = append(workers, w.Worker)
		}
	}
	slices.SortFunc(workers, func(a, b *batonv1.Worker) int { return cmp.Compare(a.GetId(), b.GetId()) })
	return workers
}

// models has the model of each live worker.
func (f *Fleet) models() (models []string) {
	for _, w := range f.workersOf("") {
		models = append(models, w.GetModel())
	}
	return models
}

// unserved returns the models of which no worker can take a stream. A model whose last worker left before since was probably retired,
// so it counts only if it was asked for by name, or if the gateway has no worker at all.
func (f *Fleet) unserved(model string, since time.Time) (models []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	hasWorker, served := map[*modelState]bool{}, map[*modelState]bool{}
	for _, w := range f.live {
		hasWorker[w.model] = true
		served[w.model] = served[w.model] || w.canDecode && w.trouble == nil
	}
	for _, name := range slices.Sorted(maps.Keys(f.byModel)) {
		m := f.byModel[name]
		inUse := hasWorker[m] || m.lastLeft.After(since) || len(f.live) == 0
		if !served[m] && (name == model || model == "" && inUse) {
			models = append(models, name)
		}
	}
	return models
}

// eventsSince returns copies of the events that touch a window, the latest first. A worker that stays away is left out once
// its departure is before the window, since it may have been retired.
func (f *Fleet) eventsSince(model string, since time.Time) (events []*batonv1.WorkerEvent) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, e := range slices.Backward(f.events.appendTo(f.borrows.appendTo(nil))) {
		lasts := e.GetEnded() == nil && e.GetKind() != died && e.GetKind() != lost
		inWindow := lasts || cmp.Or(e.GetEnded(), e.GetAt()).AsTime().After(since) || e.GetAt().AsTime().Equal(since)
		if inWindow && (model == "" || e.GetModel() == model) {
			events = append(events, proto.CloneOf(e))
		}
	}
	slices.SortStableFunc(events, func(a, b *batonv1.WorkerEvent) int { return b.GetAt().AsTime().Compare(a.GetAt().AsTime()) })
	return events
}
