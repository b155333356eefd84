package sched

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/policy/cost"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/services/testkit/scenario"
)

// TestScenarios plays sequences through one worker, and prints the scheduler's actions.
//
//	run [slots=N] [space=N] [batch=N] [chunk=N] [swap=N] [device=cpu] [step=TIME] [cache] [external] [show=(KIND,...)] [until=TIME]
//	    [pauses=TIME due=TIME]
//	NAME prompt=a100+b20 [output=N] [class=CLASS] [at=TIME] [waited=TIME] [kv=TIME] [cancel=TIME] [checkpoint=N]
//	    [tenant=N] [weight=N] [lags=TIME reads=TIME]
//
// A sequence without output is a prefill job. With kv, it awaits a hand-off that is complete at that time.
// With checkpoint, on a worker with a cache, it wants a checkpoint there.
// With lags, its client falls behind from then until reads.
// With pauses, the worker shares its device with a prefill that has its deadline at due, and that pauses at that interval.
// With until, the run ends there and prints each sequence's state and the worker's report.
func TestScenarios(t *testing.T) {
	scenario.Run(t, func() map[string]scenario.Command {
		return map[string]scenario.Command{"run": func(args scenario.Line, lines []scenario.Line) string { return newWorker(args).run(lines) }}
	})
}

// scripted is a sequence of a scenario.
type scripted struct {
	scenario.Line
	entry         Sequence[*scripted]
	progress      Progress
	chain         kvtransfer.Chain
	added, paused bool
}

// worker is the simplest driver of a Scheduler: every action takes its predicted time, and the cache never evicts.
type worker struct {
	args      scenario.Line
	costs     *batonv1.Costs
	scheduler *Scheduler[*scripted]
	cache     map[kvtransfer.Key]bool
	sequences []*scripted
	now       time.Duration
	trace     strings.Builder
}

func newWorker(args scenario.Line) *worker {
	w := &worker{args: args, costs: proto.CloneOf(testkit.DeviceCosts[cmp.Or(args.Text("device"), "gpu")]), cache: map[kvtransfer.Key]bool{}}
	if args.Has("step") {
		w.costs.Step = args.Duration("step").Seconds()
		w.costs.StepSequence = 0
		w.costs.StepContextToken = 0
	}
	config := Config[*scripted]{
		Capacity: &batonv1.Capacity{
			Slots:            int32(args.Int("slots", 16)),
			KvTokens:         int32(args.Int("space", 100_000)),
			BatchTokens:      int32(args.Int("batch", 1024)),
			LocalChunkTokens: int32(args.Int("chunk", 0)),
		},
		Costs:      func() *batonv1.Costs { return w.costs },
		TokenBytes: 1,
		SwapTokens: args.Int("swap", 100_000),
		External:   args.Has("external"),
	}
	if args.Has("cache") {
		config.Cache = w
	}
	w.scheduler = New(config)
	return w
}

func (w *worker) Match(s *scripted) int {
	length := s.progress.Computed
	for length < s.chain.Len() && w.cache[w.BlockAt(s, length)] {
		length = s.chain.Block(length, s.chain.Len()).End
	}
	return length
}

func (w *worker) NextCheckpoint(s *scripted, start int) int {
	if position := s.Int("checkpoint", 0); position > start {
		return position
	}
	return 0
}

func (w *worker) BlockAt(s *scripted, position int) kvtransfer.Key {
	return s.chain.Block(position, s.chain.Len()).Key
}

func (w *worker) time() time.Time { return time.Time{}.Add(w.now) }

func (w *worker) run(lines []scenario.Line) string {
	for _, line := range lines {
		w.sequences = append(w.sequences, &scripted{Line: line})
	}
	until := cmp.Or(w.args.Duration("until"), time.Hour)
	w.pause()
	for w.now < until {
		w.addAndCancel()
		action := w.scheduler.Next(w.time())
		switch {
		case action.Kind != Idle:
			w.perform(action)
		case w.args.Has("pauses"):
			w.now += w.args.Duration("pauses")
			w.pause()
		case action.Recheck:
			w.now = w.nextEvent(w.now + RecheckInterval)
		default:
			w.now = w.nextEvent(until)
		}
	}
	if w.args.Has("until") {
		w.printReport()
	}
	return w.trace.String()
}

func (w *worker) pause() {
	if w.args.Has("pauses") {
		partner := priorityOf(&group{deadline: time.Time{}.Add(w.args.Duration("due"))})
		w.scheduler.SetPause(&Pause{Began: w.time(), Next: w.args.Duration("pauses").Seconds(), Priority: partner})
	}
}

func (w *worker) addAndCancel() {
	for _, s := range w.sequences {
		if !s.added && s.Duration("at") <= w.now {
			w.add(s)
		}
		if paused := s.Has("lags") && s.Duration("lags") <= w.now && w.now < s.Duration("reads"); paused != s.paused {
			s.paused = paused
			w.scheduler.SetFlow(w.time(), &s.entry, Flow{Paused: paused})
		}
		if s.Has("cancel") && s.Duration("cancel") <= w.now {
			w.scheduler.Finish(&s.entry)
		}
	}
}

func (w *worker) add(s *scripted) {
	s.added = true
	tokens := scenario.Tokens(s.Text("prompt"))
	if !s.Has("output") {
		// A job's prompt is written without the last token, which the job does not compute.
		tokens = append(tokens, 0)
	}
	s.chain = kvtransfer.NewChain(nil, "", tokens[:len(tokens)-1])
	if s.Has("kv") {
		s.progress.Awaits = HandOff
	}
	s.entry = Sequence[*scripted]{Owner: s, PromptTokens: len(tokens), MaxTokens: s.Int("output", 0), Progress: s.progress}
	objective := policy.Objectives{}.Of(s.Class())
	urgency := &batonv1.Urgency{
		Class: s.Class().Proto(), TtftLeft: durationpb.New(objective.TTFT - s.Duration("waited")), Itl: durationpb.New(objective.ITL),
		Tenant: &batonv1.Tenant{Id: uint64(s.Int("tenant", 0)), Weight: float32(s.Int("weight", 1))},
	}
	arrived := time.Time{}.Add(s.Duration("at"))
	testkit.Must(w.scheduler.Add(arrived, Request{Urgency: urgency, Prompt: s.chain, CacheMatch: w.Match(s)}, &s.entry))
}

func (w *worker) nextEvent(latest time.Duration) time.Duration {
	for _, s := range w.sequences {
		for _, field := range []string{"at", "kv", "cancel", "reads"} {
			if at := s.Duration(field); at > w.now {
				latest = min(latest, at)
			}
		}
	}
	return latest
}

// perform carries an action out, and prints what it changed.
func (w *worker) perform(action Action[*scripted]) {
	var changes []string
	var seconds float64
	context := 0
	for _, work := range action.Work {
		s := work.Owner
		p := &s.progress
		span := fmt.Sprintf("%s %d-%d", s.Name, work.Start, work.End)
		switch {
		case action.Kind == Admit:
			changes = append(changes, s.Name)
		case action.Kind == Free:
			changes = append(changes, s.Name)
			w.export(s)
		case action.Kind == Preempt:
			changes = append(changes, s.Name)
			w.export(s)
			p.Computed = 0
		case action.Kind == Load && s.Duration("kv") <= w.now:
			changes = append(changes, span)
			*p = Progress{Computed: work.End}
		case action.Kind == Step:
			changes = append(changes, s.Name)
			context += p.Computed
			seconds = cost.StepTime(w.costs, len(action.Work), context)
			p.Computed++
			p.Generated++
		case action.Kind == Restore && work.Start < work.End:
			changes = append(changes, span)
			p.Computed = work.End
		case action.Kind == Prefill:
			changes = append(changes, span)
			seconds += cost.PrefillTime(w.costs, work.Start, work.End, work.End-work.Start)
			p.Computed = work.End
			if work.Checkpoint {
				changes = append(changes, "and a checkpoint")
			}
			if work.FirstToken {
				changes = append(changes, "and its first token")
				p.Generated++
			}
		case action.Kind == Export:
			w.export(s)
		}
		w.scheduler.Update(&s.entry, *p)
		if p.Generated > 0 && p.Generated == s.entry.MaxTokens {
			w.scheduler.Finish(&s.entry)
		}
	}
	shown := !w.args.Has("show") || slices.Contains(strings.Split(w.args.Text("show"), ","), action.Kind.String())
	if shown && len(changes) > 0 {
		fmt.Fprintf(&w.trace, "%5.0f ms: %s %s\n", 1000*w.now.Seconds(), action.Kind, strings.Join(changes, " "))
	}
	w.now += cost.Duration(seconds)
}

func (w *worker) export(s *scripted) {
	for _, block := range s.chain.Blocks(0, s.chain.Len()) {
		if w.args.Has("cache") && block.End <= s.progress.Computed {
			w.cache[block.Key] = true
		}
	}
	if s.entry.state == Sending {
		w.scheduler.Finish(&s.entry)
	}
}

func (w *worker) printReport() {
	for _, s := range w.sequences {
		fmt.Fprintf(&w.trace, "%s is %s\n", s.Name, s.entry.state)
	}
	load, work := w.scheduler.Report(w.time())
	fmt.Fprintf(&w.trace, "%d running in %d tokens, %d waiting for %d, %d streams, %d tokens of backlog\n",
		load.GetRunning(), load.GetReservedKvTokens(), load.GetWaiting(), work.GetWaitingKvTokens(), work.GetStreams(), load.GetBacklogTokens())
	fmt.Fprintf(&w.trace, "%d slots would go to a more urgent class\n", work.GetBatchSlots())
	for _, p := range work.GetPending() {
		fmt.Fprintf(&w.trace, "pending: %.0f ms of prefill, due in %.0f ms\n", 1000*p.GetSeconds(), 1000*p.GetDue())
	}
}
