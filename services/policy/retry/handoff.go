package retry

const (
	// MaxJobOffers is how many prefill workers a gateway offers one job, before it leaves the prompt to the decode worker.
	MaxJobOffers = 3
	// maxHandOffs bounds how often one sequence asks for a prefill worker.
	maxHandOffs = 4
	// maxFailedHandOffs keeps a prompt that crashes prefill workers from crashing them all.
	maxFailedHandOffs = 2
)

// HandOffEnd says why a hand-off ended before all of its KV had arrived.
type HandOffEnd int

// The ways.
const (
	// PullFailed means that the prefill worker or the link to it failed.
	PullFailed HandOffEnd = iota
	// Preempted means that the sequence lost its slot on the decode worker.
	Preempted
	// NoPrefillWorker means that no prefill worker took the job.
	NoPrefillWorker
	// UnusableKV means that the decode worker's engine cannot use what the prefill worker gave, so another job would do no better.
	UnusableKV
)

// HandOffs is a decode worker's record of one sequence's unfinished hand-offs. The zero value has none.
type HandOffs struct{ ended, failed int }

// Ended takes in an unfinished hand-off, and reports whether to ask for another. If not, the decode worker prefills the rest itself.
func (h *HandOffs) Ended(how HandOffEnd) (again bool) {
	h.ended++
	switch how {
	case PullFailed:
		h.failed++
		return h.failed < maxFailedHandOffs && h.ended < maxHandOffs
	case Preempted:
		return h.ended < maxHandOffs
	default:
		return false
	}
}

// Count returns how many hand-offs have ended unfinished.
func (h *HandOffs) Count() int { return h.ended }
