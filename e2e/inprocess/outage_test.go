package inprocess

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	natstest "github.com/nats-io/nats-server/v2/test"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/bus"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/sim"
)

func TestABrokenHandOffGoesOnWithAnotherPrefillWorker(t *testing.T) {
	request := greedy(seeded(641), 8)
	want := undisturbed(t, request)
	all := map[string]harm{"a corrupt link": func(_ context.Context, w linked) error {
		w.link.Set(testkit.Corrupt)
		return nil
	}}
	maps.Copy(all, harms)
	for name, strike := range all {
		for _, failures := range []int32{1, 2} {
			t.Run(fmt.Sprint(name, " ", failures), func(t *testing.T) {
				t.Parallel()
				c := newCluster(t, "", gateway.Config{Split: route.Always})
				decode := c.addLinked(workers.Config{Role: roles.Decode})
				var struck atomic.Int32
				for i := range 3 {
					w := c.addLinked(workers.Config{Role: roles.Prefill, ID: fmt.Sprint("prefill-", i)})
					w.set(hooks{compute: func(ctx context.Context, spans []engine.Span) error {
						if spans[0].Start != 256 {
							return nil
						}
						attempt := struck.Add(1)
						if attempt > failures {
							return nil
						}
						testkit.Eventually(t, "the blocks so far have come", func() bool { return decode.counts().imported >= 256 })
						return strike(ctx, w)
					}})
				}
				got := c.generate(request)
				wantSameAnswer(t, got, want)
				onDecode := 641 - decode.counts().imported
				wantFallback(t, got, onDecode, "the hand-off from prefill-")
				seen := decode.counts()
				if (onDecode == 1) != (failures == 1) || onDecode > 641-256 || len(got.GetRecord().GetFallbacks()) != int(failures) {
					t.Errorf("decode has had %+v, and the record is %v", seen, got.GetRecord())
				}
				c.awaitMetrics(fmt.Sprint(`baton_fallbacks_total{kind="hand_off",model="tiny"} `, failures))
			})
		}
	}
}

// slowDown makes each of the workers' steps slow until hurry is called, so that a stream stays open while other requests are served.
func slowDown(all ...linked) (hurry func()) {
	var hurried atomic.Bool
	for _, w := range all {
		w.set(hooks{compute: func(context.Context, []engine.Span) error {
			if !hurried.Load() {
				time.Sleep(50 * time.Millisecond)
			}
			return nil
		}})
	}
	return func() { hurried.Store(true) }
}

func (c *cluster) awaitSplit() {
	c.t.Helper()
	testkit.Eventually(c.t, "requests are split", func() bool { return c.generate(greedy(seeded(100), 2)).GetRecord().GetRoute() == "split" })
}

func TestRequestsAreServedWithoutNATS(t *testing.T) {
	for name, fault := range map[string]testkit.Fault{"down": testkit.Cut, "frozen": testkit.Frozen} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			broker := testkit.Must(bus.StartBroker("127.0.0.1:0", nil))
			t.Cleanup(broker.Close)
			link := testkit.NewLink(t, broker.Address().String())
			c := newCluster(t, "", gateway.Config{NATS: "nats://" + link.Address, Split: route.Always})
			c.addLinked(workers.Config{Role: roles.Prefill})
			decode := c.addLinked(workers.Config{Role: roles.Decode})
			doomed := c.addLinked(workers.Config{Role: roles.Decode, ID: "doomed"})
			hurry := slowDown(decode, doomed)
			running := c.begin(greedy(seeded(100), 2000))
			testkit.Eventually(t, "tokens flow", func() bool { return decode.counts().resident+doomed.counts().resident > 101 })

			link.Set(fault)
			doomed.stop()
			// By the time that the stopped worker is forgotten, the live ones would be too if the gateway did not ping them.
			testkit.Eventually(t, "the stopped worker is forgotten", func() bool {
				wantFallback(t, c.generate(greedy(seeded(100), 2)), 100, "NATS")
				return c.presenceOf(doomed.worker) == nil
			})
			wantFallback(t, c.generate(greedy(seeded(100), 2)), 100, "NATS does not reach 1")
			hurry()
			if len(tokensOf(running.result())) != 2000 {
				t.Error("the running stream was cut short")
			}
			link.Set(testkit.Sound)
			c.awaitSplit()
		})
	}
}

func TestTwoGatewaysOutliveAnyNodeOfANATSCluster(t *testing.T) {
	var nodes []*server.Server
	var urls []string
	for i := range 3 {
		options := &server.Options{Host: "127.0.0.1", Port: server.RANDOM_PORT, NoSigs: true, NoLog: true, Cluster: server.ClusterOpts{
			Name: "c", Host: "127.0.0.1", Port: server.RANDOM_PORT,
		}}
		for _, other := range nodes[:i] {
			options.Routes = append(options.Routes, server.RoutesFromStr("nats://"+other.ClusterAddr().String())...)
		}
		nodes = append(nodes, natstest.RunServer(options))
		t.Cleanup(nodes[i].Shutdown)
		urls = append(urls, nodes[i].ClientURL())
	}
	config := gateway.Config{NATS: strings.Join(urls, ","), Split: route.Always, Members: withSecret(secret)}
	both := []*cluster{newCluster(t, "", config), newCluster(t, "", config)}
	both[0].addLinked(workers.Config{Role: roles.Prefill})
	decode := both[0].addLinked(workers.Config{Role: roles.Decode})
	testkit.Receive(t, "the second gateway to be ready", both[1].gateway.Ready())
	hurry := slowDown(decode)
	var running []*call
	for _, c := range both {
		c.awaitSplit()
		running = append(running, c.begin(greedy(seeded(100), 2000)))
	}
	for range 2 {
		busiest := nodes[0]
		for _, node := range nodes {
			if node.Running() && (!busiest.Running() || node.NumClients() > busiest.NumClients()) {
				busiest = node
			}
		}
		busiest.Shutdown()
		both[0].awaitSplit()
		both[1].awaitSplit()
	}
	hurry()
	wantSameAnswer(t, running[0].result(), running[1].result())
}

func TestACheckNamesEachLinkThatFails(t *testing.T) {
	c := newCluster(t, "", gateway.Config{Split: route.Never, Members: withSecret(secret)})
	c.addLinked(workers.Config{Role: roles.Decode})
	c.addLinked(workers.Config{Role: roles.Prefill, ID: "sound"})
	c.addLinked(workers.Config{Role: roles.Prefill, ID: "faulty"}).set(failAt(0))
	cut := c.addLinked(workers.Config{Role: roles.Prefill, ID: "cut"})
	cut.link.Set(testkit.Cut)
	c.addSim(workers.Config{Role: roles.Prefill, ID: "foreign"}, sim.Config{TokenBytes: 32})
	want := map[string]string{
		">decode": "", ">sound": "", ">faulty": "", ">foreign": "", ">cut": "connection",
		"decode>sound": "", "decode>faulty": "out of order", "decode>cut": "connection", "decode>foreign": "pairs with no decode worker",
	}
	checks := testkit.Must(batonv1.NewOperatorServiceClient(c.conn).CheckLinks(t.Context(), &batonv1.CheckLinksRequest{}))
	for {
		got, err := checks.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		check(t, err)
		name := got.GetFrom() + ">" + got.GetTo()
		failure, known := want[name]
		// A failed connection has many wordings.
		rightError := (failure == "") == (got.GetError() == "") && (failure == "connection" || strings.Contains(got.GetError(), failure))
		wrongAddress := got.GetTo() == "cut" && got.GetAddress() != cut.link.Address
		unmeasured := name == "decode>sound" && (got.GetBytesPerSecond() <= 0 || got.GetHandOff().GetKvBytes() == 0)
		if !known || !rightError || wrongAddress || unmeasured {
			t.Errorf("the check is %v", got)
		}
		delete(want, name)
	}
	if len(want) > 0 {
		t.Errorf("%v were not checked", want)
	}
}
