package observe

import (
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
)

// maxLeftWorkers keeps a request's summary short.
const maxLeftWorkers = 8

// Path follows one prompt from worker to worker, to tie it to the workers' events. It is for one goroutine.
// Its methods do nothing if its request is nil.
type Path struct {
	request            *Request
	decoder, prefiller *batonv1.Worker
}

// Path returns the path of a prompt that has not been routed yet.
func (r *Request) Path() Path { return Path{request: r} }

// Routed says which worker the prompt's next attempt decodes on.
func (p *Path) Routed(decoder *batonv1.Worker) {
	r := p.request
	if r == nil {
		return
	}
	if p.decoder != nil && p.decoder.GetIncarnation() != decoder.GetIncarnation() {
		p.leave(p.decoder)
	}
	p.decoder = decoder
	r.mu.Lock()
	r.decoder = decoder
	r.mu.Unlock()
	if decoder.GetRole() == roles.Prefill {
		r.observer.fleet.requestBorrowed(decoder, r.arrival.ID)
	}
}

// JobAccepted says which worker took the prompt's prefill job.
func (p *Path) JobAccepted(prefiller *batonv1.Worker) {
	p.prefiller = prefiller
	if r := p.request; r != nil && prefiller.GetRole() == roles.Decode {
		r.observer.fleet.requestBorrowed(prefiller, r.arrival.ID)
	}
}

// HandOffFailed says that the prompt has given up on that worker. It may be called again for the same job.
func (p *Path) HandOffFailed() {
	if p.request != nil && p.prefiller != nil {
		p.leave(p.prefiller)
		p.request.lostWorker.Store(true)
		p.prefiller = nil
	}
}

// MovedBack says that the stream leaves a borrowed worker as planned.
func (p *Path) MovedBack() {
	if r := p.request; r != nil {
		r.noteLeft(p.decoder)
		r.observer.fleet.requestReturned(p.decoder, r.arrival.ID)
	}
	p.decoder = nil
}

// Preempted says that the worker ended the attempt to free its slot, which is no fault of that worker.
func (p *Path) Preempted() { p.decoder = nil }

func (p *Path) leave(w *batonv1.Worker) {
	r := p.request
	if !r.noteLeft(w) {
		return
	}
	inTrouble := r.observer.fleet.requestLeft(w, leaver{id: r.arrival.ID, at: time.Now()})
	if inTrouble {
		r.lostWorker.Store(true)
	}
}

// noteLeft reports false if the request, with any of its prompts, has left that worker before.
func (r *Request) noteLeft(w *batonv1.Worker) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.Contains(r.leftWorkers, w.GetId()) {
		return false
	}
	if len(r.leftWorkers) < maxLeftWorkers {
		r.leftWorkers = append(r.leftWorkers, w.GetId())
	}
	return true
}
