package policy

import (
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Queues counts the requests that wait on workers, by what they wait for. Summed over time, its unit is request-seconds.
type Queues struct {
	// prefill waits for other prompts to be computed, and handOff for a slot whose holder awaits its KV from a prefill worker.
	prefill, handOff float64
	// slots and space wait for a running stream to free its slot or its KV space.
	slots, space float64
	// streams is not a queue: it counts the streams that are running.
	streams float64
}

// QueuesOf reads a worker's report. It leaves out less urgent classes than the given one, since they hold that class's requests up little.
func QueuesOf(w *batonv1.Worker, work *batonv1.Work, class Class) Queues {
	var pending, prefilling float64
	for _, p := range work.GetPending() {
		// A prefill ahead has no class.
		if p.GetClass() == 0 || p.GetClass() > int32(class.Proto()) {
			continue
		}
		pending++
		if p.GetSeconds() > 0 {
			prefilling++
		}
	}
	load := w.GetLoad()
	waiting := min(pending, float64(load.GetWaiting()))
	// One of the prompts that have a slot is being computed, and the others wait for it.
	q := Queues{streams: float64(work.GetStreams()), prefill: max(0, prefilling-waiting-1)}

	// A decode worker reserves a slot before the prompt is prefilled. So who holds the slots tells what its queue waits for.
	behindStreams := waiting * min(1, q.streams/max(1, float64(load.GetRunning())))
	if load.GetRunning() >= w.GetCapacity().GetSlots() {
		q.slots = behindStreams
	} else {
		q.space = behindStreams
	}
	if work.GetAwaitedTokens() > int64(load.GetBacklogTokens()) {
		q.handOff = waiting - behindStreams
	} else {
		q.prefill += waiting - behindStreams
	}
	return q
}

// Add adds a multiple of other queues.
func (q *Queues) Add(other Queues, factor float64) {
	q.prefill += factor * other.prefill
	q.handOff += factor * other.handOff
	q.slots += factor * other.slots
	q.space += factor * other.space
	q.streams += factor * other.streams
}
