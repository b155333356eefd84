package fleet

import (
	"slices"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
)

const (
	// quietBeats without a presence mean that NATS does not reach a worker, or that it is gone.
	quietBeats = 3
	// missedBeats is how many a worker may go without any sign of life before it is forgotten.
	missedBeats = 5
)

// liveness is counted in beats, so that a pause of the gateway is not held against a worker.
type liveness struct {
	// unheard counts since its last presence, and unreached since that or its last answer to a ping.
	unheard, unreached int
	// suspect is set from a failed call until a ping is answered, and proven from its first answer on.
	suspect, proven bool
}

func (l liveness) offBus() bool { return l.unheard >= quietBeats }

// Beat is for each heartbeat. It forgets the lost, renews the replica advice, and returns the workers to ping.
func (f *Fleet) Beat() (doubtful []*batonv1.Worker) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range f.members {
		m.unheard++
		m.unreached++
	}
	f.remove("it fell silent", func(m *member) bool { return m.unreached > missedBeats })
	for rival := range f.rivals {
		f.rivals[rival]++
		if f.rivals[rival] > missedBeats {
			delete(f.rivals, rival)
		}
	}
	f.advise(time.Now(), bus.Heartbeat)
	for _, m := range f.members {
		if !m.loading && (m.suspect || !m.proven || m.offBus()) {
			doubtful = append(doubtful, m.Worker)
		}
	}
	return doubtful
}

func (f *Fleet) change(incarnation string, apply func(*member)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if i := slices.IndexFunc(f.members, func(m *member) bool { return m.GetIncarnation() == incarnation }); i >= 0 {
		m := f.members[i]
		was := m.suspect
		apply(m)
		if m.suspect != was {
			f.stir()
		}
	}
}

// Reached takes in the answer to a ping. Its presence, which may be nil, stands in for those that NATS does not bring.
func (f *Fleet) Reached(incarnation string, presence *batonv1.Presence) {
	f.change(incarnation, func(m *member) {
		m.suspect, m.proven, m.unreached = false, true, 0
		if presence != nil && m.offBus() {
			f.hear(m, presence)
		}
	})
}

// Suspect takes in a call that did not get through. Others are preferred until the worker answers a ping.
func (f *Fleet) Suspect(incarnation string, reason error) {
	f.change(incarnation, func(m *member) {
		if !m.suspect && m.GetDraining() == "" {
			f.log.Warn("cannot reach a worker; if it runs, check its --advertise and any firewall", "id", m.GetId(), "address", m.GetAddress(), "error", reason)
		}
		m.suspect = true
	})
}

// Unheard takes in a job that NATS did not bring to a worker. It gets no other until its next presence.
func (f *Fleet) Unheard(incarnation string) {
	f.change(incarnation, func(m *member) { m.unheard = max(m.unheard, quietBeats) })
}

// Suspects returns the incarnations under suspicion.
func (f *Fleet) Suspects() (incarnations []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range f.members {
		if m.suspect {
			incarnations = append(incarnations, m.GetIncarnation())
		}
	}
	return incarnations
}

// Forget drops a worker that is known to have ended.
func (f *Fleet) Forget(id string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.remove("its process ended", func(m *member) bool { return m.GetId() == id })
}
