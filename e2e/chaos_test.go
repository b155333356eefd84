package e2e

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/baton/baton/services/testkit"
)

var (
	chaosSeed    = flag.Uint64("chaos-seed", 1, "seed of the chaos tests' requests and faults")
	chaosStreams = flag.Int64("chaos-streams", 0, "least streams in a chaos test (default: a short form)")
	chaosFaults  = flag.Int64("chaos-faults", 0, "least faults in a chaos test (default: a short form)")
	chaosModel   = flag.String("chaos-model", "", "GGUF file for the real engine's chaos test (default: a tiny model)")
)

// target is a process into which faults are injected. It can be restarted at its address, and others reach it through a faulty link.
type target struct {
	*baton
	id     string
	args   []string
	link   *testkit.Link
	broker bool
}

// chaos is a gateway, a broker in a second gateway's process, and workers.
type chaos struct {
	server
	grpc                 string
	broker               *target
	decoders, prefillers []*target
	// partners counts the prefill workers that run in the decode workers' processes.
	partners int
	streams  *streams
	gateway  *baton
	keyFile  string
	// doubleKills and reloads count those among the faults.
	doubleKills, reloads atomic.Int64
}

// newChaos starts so many workers of each role. If prefillers is 0, each decode worker shares its process with a prefill worker.
func newChaos(t *testing.T, gatewayFlag string, decoders, prefillers int, engine ...string) *chaos {
	t.Setenv("BATON_CLUSTER_SECRET", "a secret of some length")
	newTarget := func(id string, args func(own, linked string) []string) *target {
		own := unusedAddress(t)
		p := &target{id: id, link: testkit.NewLink(t, own)}
		p.args = args(own, p.link.Address)
		p.baton = start(t, p.args...)
		return p
	}
	c := &chaos{broker: newTarget("the broker", func(own, _ string) []string {
		return []string{"gateway", "--nats-listen", own, "--http", freePort, "--grpc", freePort}
	})}
	nats := "--nats=nats://" + c.broker.link.Address
	c.broker.broker = true
	c.keyFile = filepath.Join(t.TempDir(), "keys.yaml")
	check(t, os.WriteFile(c.keyFile, []byte(chaosKeys(0)), 0o600))
	c.gateway, c.server = startGateway(t, nats, gatewayFlag, "--api-key-file", c.keyFile)
	c.header = http.Header{"Authorization": {"Bearer " + tenantKey(0)}}
	c.grpc = c.gateway.await(`grpc=(\S+)\n`)
	for i := range decoders + prefillers {
		role := "decode"
		group := &c.decoders
		if i >= decoders {
			role = "prefill"
			group = &c.prefillers
		}
		id := fmt.Sprint(role, "-", i)
		*group = append(*group, newTarget(id, func(own, linked string) []string {
			args := append([]string{"worker", "--role", role, "--id", id, nats, "--listen", own, "--advertise", linked}, engine...)
			if prefillers == 0 {
				c.partners++
				for _, arg := range append([]string{"--role=prefill", fmt.Sprint("--id=prefill-", i), nats, "--listen=" + freePort}, engine...) {
					args = append(args, "--partner-arg="+arg)
				}
			}
			return args
		}))
	}
	for _, p := range slices.Concat(c.decoders, c.prefillers) {
		c.awaitListed(p, true)
	}
	return c
}

// chaosKeys returns a key file. Each version gives the tenants other weights, and has a further key that no other version has.
func chaosKeys(version int) string {
	file := fmt.Sprintf("keys:\n- passing-%d\n", version)
	for i := range tenants {
		file += fmt.Sprintf("- {key: %s, weight: %d}\n", tenantKey(i), 1+(i+version)%5)
	}
	return file
}

// reloadKeys returns once the gateway has a new version of the key file, with or without being told.
func (c *chaos) reloadKeys() {
	version := int(c.reloads.Add(1))
	check(c.t, os.WriteFile(c.keyFile, []byte(chaosKeys(version)), 0o600))
	if version%2 == 1 {
		check(c.t, c.gateway.Process.Signal(syscall.SIGHUP))
	}
	awaitKey(c.t, c.url, fmt.Sprint("passing-", version), http.StatusOK)
}

// killTwo kills two workers within 100 ms, as the loss of a machine or a careless rollout does.
func (c *chaos) killTwo(targets []*target, random *rand.Rand) {
	order := random.Perm(len(targets))
	both := []*target{targets[order[0]], targets[order[1]]}
	gap := time.Duration(random.Int64N(int64(100 * time.Millisecond)))
	c.t.Logf("%s, and %s later %s: SIGKILL", both[0].id, gap, both[1].id)
	c.doubleKills.Add(1)
	check(c.t, both[0].Process.Kill())
	time.Sleep(gap)
	check(c.t, both[1].Process.Kill())
	c.awaitStreams(1 + random.Int64N(2*c.streams.clients))
	for _, p := range both {
		c.restart(p)
	}
	for _, p := range both {
		c.awaitListed(p, true)
	}
}

func (c *chaos) restart(p *target) {
	testkit.Receive(c.t, p.id+" to end", p.ended)
	p.baton = launch(c.t, exec.CommandContext(c.t.Context(), binary(), p.args...))
}

func (c *chaos) awaitListed(p *target, listed bool) {
	testkit.Eventually(c.t, fmt.Sprint(p.id, " is listed: ", listed), func() bool {
		return p.broker || slices.ContainsFunc(c.workers(), func(w worker) bool { return w.PID == p.Process.Pid }) == listed
	})
}

// awaitStreams waits until count more streams have ended. Faults last for a number of streams, and not for a time.
func (c *chaos) awaitStreams(count int64) {
	from := c.streams.ended.Load()
	testkit.Eventually(c.t, "streams go on", func() bool { return c.streams.ended.Load() >= from+count })
}

type fault struct {
	name   string
	signal syscall.Signal
	link   testkit.Fault
	// double hits two workers, if the group has a third.
	double bool
}

var faults = []fault{
	{name: "SIGKILL", signal: syscall.SIGKILL},
	{name: "SIGKILL", signal: syscall.SIGKILL, double: true},
	{name: "SIGSTOP", signal: syscall.SIGSTOP},
	{name: "SIGTERM", signal: syscall.SIGTERM},
	{name: "a cut link", link: testkit.Cut},
	{name: "a corrupt link", link: testkit.Corrupt},
	{name: "a frozen link", link: testkit.Frozen},
	{name: "a slow link", link: testkit.Slow},
}

// injectFaults applies every fault in turn to a random target, while more returns true. Each target recovers before the next fault.
func (c *chaos) injectFaults(targets []*target, random *rand.Rand, more func() bool) {
	for order := []int(nil); more(); order = order[1:] {
		if len(order) == 0 {
			order = random.Perm(len(faults))
		}
		fault := faults[order[0]]
		if fault.double && len(targets) > 2 {
			c.killTwo(targets, random)
		} else {
			c.inject(targets[random.IntN(len(targets))], fault, random)
		}
		// The keys change with the faults of the broker, whose goroutine is the only one to write them.
		if targets[0].broker {
			c.reloadKeys()
		}
	}
}

func (c *chaos) inject(p *target, fault fault, random *rand.Rand) {
	c.t.Logf("%s: %s", p.id, fault.name)
	p.link.Set(fault.link)
	if fault.signal != 0 {
		check(c.t, p.Process.Signal(fault.signal))
	}
	c.awaitStreams(1 + random.Int64N(2*c.streams.clients))
	if fault.signal == syscall.SIGSTOP && random.IntN(2) == 0 {
		c.awaitListed(p, false)
	}
	p.link.Set(testkit.Sound)
	switch fault.signal {
	case syscall.SIGSTOP:
		check(c.t, p.Process.Signal(syscall.SIGCONT))
	case syscall.SIGKILL, syscall.SIGTERM:
		c.restart(p)
	}
	c.awaitListed(p, true)
	c.awaitStreams(c.streams.clients)
}

// usage is the resources that a process holds, in which a leak would show.
type usage struct{ goroutines, descriptors, heapGoalMiB int }

func usageOf(s server) usage {
	text := s.text("/metrics")
	read := func(name string) int {
		return int(testkit.Must(strconv.ParseFloat(regexp.MustCompile(`\n` + name + ` (\S+)`).FindStringSubmatch(text)[1], 64)))
	}
	return usage{read("go_goroutines"), read("process_open_fds"), read("go_memstats_next_gc_bytes") >> 20}
}

// idleUsage waits until no worker has a slot in use or a block pinned, and then returns each process's usage.
func (c *chaos) idleUsage() map[string]usage {
	type load struct {
		Running, Waiting int
		Reserved         int    `json:"reserved_kv_tokens"`
		Pinned           string `json:"store_bytes"`
	}
	all := map[string]usage{
		"the gateway": usageOf(c.server),
		c.broker.id:   usageOf(server{t: c.t, url: "http://" + c.broker.await(`http=(\S+) `)}),
	}
	testkit.Eventually(c.t, "every worker is idle", func() bool {
		listed := fetch[struct{ Workers []struct{ Load load } }](c.server, "GET", "/baton/v1/workers", "").Workers
		busy := slices.ContainsFunc(listed, func(w struct{ Load load }) bool { return w.Load != load{Pinned: "0"} })
		return len(listed) == len(c.decoders)+len(c.prefillers)+c.partners && !busy
	})
	for _, p := range slices.Concat(c.decoders, c.prefillers) {
		all[p.id] = usageOf(server{t: c.t, url: "http://" + p.await(`metrics=(\S+)\n`)})
	}
	return all
}

func (c *chaos) run(s *streams, leastStreams, leastFaults int64) {
	c.streams = s
	if *chaosStreams+*chaosFaults > 0 {
		leastStreams = *chaosStreams
		leastFaults = *chaosFaults
	}
	stop := s.start()
	c.awaitStreams(4 * s.clients)
	stop()
	before := c.idleUsage()

	s.completed.Store(0)
	stop = s.start()
	var injected atomic.Int64
	var injecting sync.WaitGroup
	// The decode workers, the prefill workers and the broker get their faults concurrently.
	for group, targets := range [][]*target{c.decoders, c.prefillers, {c.broker}} {
		if len(targets) == 0 {
			continue
		}
		rounds := 0
		injecting.Go(func() {
			c.injectFaults(targets, rand.New(rand.NewPCG(*chaosSeed, uint64(group))), func() bool {
				rounds++
				// However short the run, the decode workers get every kind of fault.
				faultsUntried := group == 0 && rounds <= len(faults)
				// A fault can miss every stream that is under way, so they go on for a while until one has had to move.
				noneMoved := group == 0 && s.migrated.Load() == 0 && rounds <= 10*len(faults)
				tooShort := injected.Load() < leastFaults || s.completed.Load() < leastStreams
				more := (tooShort || faultsUntried || noneMoved) && !c.t.Failed()
				if more {
					injected.Add(1)
				}
				return more
			})
		})
	}
	injecting.Wait()
	stop()
	c.t.Logf("%d of the faults killed two workers; the keys were reloaded %d times", c.doubleKills.Load(), c.reloads.Load())
	c.t.Logf("%d faults; %d whole streams, of which %d migrated and %d had other fallbacks; %d cancelled; %d borrowed a worker",
		injected.Load(), s.completed.Load(), s.migrated.Load(), s.fellBack.Load(), s.cancelled.Load(), s.borrowed.Load())
	if s.migrated.Load() == 0 {
		c.t.Error("no stream was migrated")
	}
	c.wantBaseline(before)
}

func (c *chaos) wantBaseline(before map[string]usage) {
	// Links between workers are made when first needed, in each direction, and then kept.
	links := 2 * (len(c.decoders) + len(c.prefillers) + c.partners)
	const goroutinesOfALink, heapSlack = 7, 16
	var after map[string]usage
	defer func() { c.t.Logf("before: %+v\nafter:  %+v", before, after) }()
	testkit.Eventually(c.t, "all are back at their baseline", func() bool {
		after = c.idleUsage()
		for id, was := range before {
			now := after[id]
			leaked := now.goroutines > was.goroutines+goroutinesOfALink*links ||
				now.descriptors > was.descriptors+links ||
				now.heapGoalMiB > 2*was.heapGoalMiB+heapSlack
			if leaked {
				return false
			}
		}
		return true
	})
}

func TestChaosChangesNoTokenOnSim(t *testing.T) {
	for _, roles := range []string{"elastic", "fixed"} {
		t.Run(roles, func(t *testing.T) {
			c := newChaos(t, "--roles="+roles, 3, 2,
				"--engine=sim", "--sim-speed=4", "--sim-token-bytes=64", "--kv-store=2MiB", "--context=16384", "--slots=16")
			c.run(newStreams(t, c.grpc, 40, 2000, true), 500, 15)
			if borrowed := c.streams.borrowed.Load(); (borrowed > 0) != (roles == "elastic") {
				t.Errorf("%d streams borrowed a worker", borrowed)
			}
		})
	}
}

func TestChaosRepeatsNoTokenOnTheRealEngine(t *testing.T) {
	testkit.Library(t)
	model := *chaosModel
	if model == "" {
		model = testkit.Tiny{}.Write(t)
	}
	engine := []string{"--model=" + model, "--threads=1", "--kv-type=f16", "--kv-store=16MiB", "--context=4096"}
	t.Run("apart", func(t *testing.T) {
		c := newChaos(t, "--roles=elastic", 2, 1, engine...)
		c.run(newStreams(t, c.grpc, 4, 200, false), 40, 7)
	})
	t.Run("on one device", func(t *testing.T) {
		c := newChaos(t, "--split=always", 2, 0, engine...)
		c.run(newStreams(t, c.grpc, 4, 200, false), 40, 7)
	})
}
