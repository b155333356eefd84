package inprocess

import (
	"testing"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine/sim"
)

// A rolling restart drains one decode worker after the other. None of that may count as a failure of the request.
func TestARequestThatAwaitsItsKVLeavesEveryDrainingWorker(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Split: route.Always})
	prefill := c.addSim(workers.Config{Role: roles.Prefill}, sim.Config{})
	addDecoder := func(id string) *worker {
		return c.addSim(workers.Config{Role: roles.Decode, ID: id, DrainLimit: 2 * testkit.Patience}, sim.Config{})
	}
	current := addDecoder("first")
	held := prefill.holdAt(0)
	call := c.begin(greedy(seeded(300), 5))
	held.await(t)
	for _, id := range []string{"second", "third", "fourth"} {
		next := addDecoder(id)
		current.cancel()
		c.awaitLoad(next, "has the request", holding(1))
		current = next
	}
	held.open()
	if record := call.result().GetRecord(); record.GetDecodeWorker() != "fourth" || record.GetRoute() != "split" {
		t.Errorf("the record is %v", record)
	}
}
