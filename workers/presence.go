package workers

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/workers/internal/line"
)

// reportPause gathers a burst of changes into one report.
const reportPause = 20 * time.Millisecond

// presence fits a message of so many bytes. The cache's changes that do not fit follow in the next ones.
func (p *parts) presence(fixed *batonv1.Worker, worker role, limit int) *batonv1.Presence {
	const hintBytes, envelopeBytes, maxHints = 8, 64, 8192
	self := proto.CloneOf(fixed)
	presence := &batonv1.Presence{Worker: self}
	self.Load, presence.Work = worker.Report()
	p.account(self)
	self.Gpus, _ = p.GPUs.State()
	if reason := context.Cause(p.Draining); reason != nil {
		self.Draining = reason.Error()
	}
	self.Counters.GeneratedTokens = presence.GetWork().GetTotals().GetGeneratedTokens()
	self.Rates = p.speed.rates(time.Now(), self, max(len(self.GetGpus()), p.devices))
	for work := presence.GetWork(); len(work.GetPending()) > 0 && proto.Size(presence) > limit*7/8; {
		work.Pending = work.GetPending()[:len(work.GetPending())/2]
	}
	var more bool
	presence.Cache, more = p.Store.Report(min(maxHints, (limit-proto.Size(presence)-envelopeBytes)/hintBytes))
	if more {
		p.Changed()
	}
	return presence
}

// announce runs apart from the engine, so that a long call does not look like death.
func announce(ctx context.Context, b *bus.Bus, changed line.Signal, presence func() *batonv1.Presence) {
	heartbeat := time.NewTicker(bus.Heartbeat)
	defer heartbeat.Stop()
	for ctx.Err() == nil {
		b.Announce(presence())
		time.Sleep(reportPause)
		select {
		case <-changed:
		case <-heartbeat.C:
		case <-ctx.Done():
		}
	}
}
