package retry

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

func TestClassify(t *testing.T) {
	cutAfter := func(elapsed time.Duration) Call {
		return Call{Code: codes.Unavailable, Connected: true, Recomputing: true, Elapsed: elapsed, PredictedTTFT: 10 * time.Second}
	}
	for _, c := range []struct {
		name string
		call Call
		want Failure
	}{
		{"an invalid request", Call{Code: codes.InvalidArgument, Connected: true}, Permanent},
		{"no prefill worker", Call{Code: codes.Unavailable, Connected: true, NoPrefillWorker: true}, Permanent},
		{"a full queue", Call{Code: codes.ResourceExhausted, Connected: true}, Refused},
		{"an engine error", Call{Code: codes.Internal, Connected: true}, EngineError},
		{"an engine error during a drain", Call{Code: codes.Internal, Connected: true, Draining: true}, EngineError},
		{"a cut during a drain", Call{Code: codes.Unavailable, Connected: true, Draining: true}, Draining},
		{"no connection", Call{Code: codes.Unavailable}, Unreachable},
		{"a frozen worker", Call{Code: codes.Unavailable, Connected: true, FellSilent: true}, Unreachable},
		{"a cut early in the recomputation", cutAfter(4 * time.Second), Unreachable},
		{"a cut late in the recomputation", cutAfter(5 * time.Second), Disconnected},
		{"a cut early in the first prefill", Call{Code: codes.Unavailable, Connected: true, PredictedTTFT: time.Hour}, Disconnected},
	} {
		if got := Classify(c.call); got != c.want {
			t.Errorf("%s is failure %d, want %d", c.name, got, c.want)
		}
	}
}

var start = time.Unix(1000, 0)

// historyOf reads attempts such as "a:cut@5": worker a was cut off after the prompt's fifth token.
func historyOf(t *testing.T, attempts string) *History {
	t.Helper()
	kinds := map[string]Failure{"full": Refused, "drain": Draining, "lost": Unreachable, "cut": Disconnected, "error": EngineError}
	h := new(History)
	for attempt := range strings.FieldsSeq(attempts) {
		var worker, kind string
		var generated int
		_, err := fmt.Sscan(strings.NewReplacer(":", " ", "@", " ").Replace(attempt), &worker, &kind, &generated)
		if err != nil || kinds[kind] == Permanent {
			t.Fatalf("cannot read the attempt %q: %v", attempt, err)
		}
		h.Add(start, Attempt{Worker: &batonv1.Worker{Incarnation: worker}, Failure: kinds[kind], Generated: generated})
	}
	return h
}

func TestDecide(t *testing.T) {
	for _, c := range []struct {
		name, attempts string
		migrations     int
		want           Decision
		excluded       string
	}{
		{"one crash", "a:cut@0", 3, Retry, "a"},
		{"two refusals", "a:full@0 b:full@0", 3, Retry, "a b"},
		{"three refusals", "a:full@0 b:full@0 c:full@0", 3, Fail, "a b c"},
		{"a token resets the refusals and the exclusions", "a:full@0 b:full@0 c:drain@1 a:full@1", 3, Retry, "c a"},
		{"a rolling restart before the first token", "a:drain@0 b:drain@0 c:drain@0 d:drain@0", 1, Retry, "a b c d"},
		{"unreachable workers are no crashes", "a:lost@7 b:lost@7 c:cut@7", 1, Retry, "a b c"},
		{"two cuts at one token", "a:cut@7 b:cut@7", 3, Probe, "a b"},
		{"two engine errors at one token", "a:error@7 b:error@7", 3, Quarantine, "a b"},
		{"as many crashes as allowed", "a:error@1 b:error@2 c:error@3", 3, Retry, "c"},
		{"more crashes than allowed", "a:error@1 b:error@2 c:error@3 d:error@4", 3, Quarantine, "d"},
		{"no migrations, before the first token", "a:cut@0", 0, Retry, "a"},
		{"no migrations, after the first token", "a:drain@1", 0, Fail, "a"},
		{"one attempt below the bound", strings.Repeat("a:lost@0 ", maxAttempts-1), 3, Retry, "a"},
		{"the bound on attempts", strings.Repeat("a:lost@0 ", maxAttempts), 3, Fail, "a"},
	} {
		h := historyOf(t, c.attempts)
		got := h.Decide(Limits{Migrations: c.migrations})
		if excluded := strings.Join(slices.Compact(h.Excluded()), " "); got != c.want || excluded != c.excluded {
			t.Errorf("%s: decision %d without %q, want %d without %q", c.name, got, excluded, c.want, c.excluded)
		}
	}
}

func TestAWorkerThatSurvivedDoesNotCountAgainstThePrompt(t *testing.T) {
	for _, c := range []struct {
		attempts, survivor string
		want               Decision
	}{
		{"a:cut@7 b:cut@7", "a", Retry},
		{"a:error@7 b:cut@7", "b", Retry},
		// An engine error is certain, though the worker still answers.
		{"a:error@7 b:cut@7", "a", Probe},
		{"a:error@7 b:error@7 c:cut@7", "c", Quarantine},
	} {
		h := historyOf(t, c.attempts)
		h.Survived(&batonv1.Worker{Incarnation: c.survivor})
		if got := h.Decide(Limits{Migrations: 3}); got != c.want {
			t.Errorf("%s, of which %s survived: decision %d, want %d", c.attempts, c.survivor, got, c.want)
		}
	}
}

func TestAddReportsAWorkerThatFailsAgainWithoutProgress(t *testing.T) {
	h := historyOf(t, "a:lost@3")
	again := Attempt{Worker: &batonv1.Worker{Incarnation: "a"}, Failure: Unreachable, Generated: 3}
	if !h.Add(start, again) {
		t.Error("a second failure at one token is not reported as repeated")
	}
	again.Generated++
	if h.Add(start, again) {
		t.Error("a failure after a new token is reported as repeated")
	}
}

func TestNoWorker(t *testing.T) {
	for _, c := range []struct {
		name, attempts string
		after          time.Duration
		loading        bool
		want           Wait
		excluded       string
	}{
		{"no attempt has failed", "", 0, true, Wait{}, ""},
		{"the only worker refused", "a:full@0", 0, false, Wait{}, "a"},
		{"a link may come back", "a:error@1 b:cut@1", time.Second, false, Wait{Pause: ReconnectPause}, "a"},
		{"a link stays down", "a:cut@1", reconnectWindow, false, Wait{}, ""},
		{"a worker is loading", "a:drain@1", 20 * time.Second, true, Wait{ForLoad: 40 * time.Second}, "a"},
		{"a worker loads for too long", "a:drain@1", time.Minute, true, Wait{}, "a"},
		{"the bound on attempts", strings.Repeat("a:lost@0 ", maxAttempts-1), 0, true, Wait{}, ""},
	} {
		h := historyOf(t, c.attempts)
		got := h.NoWorker(start.Add(c.after), c.loading, Limits{ColdStart: time.Minute})
		if excluded := strings.Join(h.Excluded(), " "); got != c.want || excluded != c.excluded {
			t.Errorf("%s: wait %+v without %q, want %+v without %q", c.name, got, excluded, c.want, c.excluded)
		}
	}
}

func TestWhereAStreamResumesAndMigrates(t *testing.T) {
	worker := func(change func(*batonv1.Worker)) *batonv1.Worker {
		w := &batonv1.Worker{
			Resumes:     true,
			Fingerprint: &batonv1.Fingerprint{Weights: "w", Tokenizer: "t"},
			Capacity:    &batonv1.Capacity{ContextTokens: 4096},
		}
		change(w)
		return w
	}
	same := worker(func(*batonv1.Worker) {})
	smaller := worker(func(w *batonv1.Worker) { w.Capacity.ContextTokens = 512 })
	external := worker(func(w *batonv1.Worker) { w.Server = new(batonv1.EngineServer) })
	foreign := worker(func(w *batonv1.Worker) { w.Fingerprint.Tokenizer = "other" })
	running := Stream{Previous: same, TargetLength: 1 << 20}
	for _, c := range []struct {
		name                    string
		stream                  Stream
		to                      *batonv1.Worker
		full, resumes, migrates bool
	}{
		{name: "an equal worker", stream: running, to: same, resumes: true, migrates: true},
		{name: "a full worker", stream: running, to: same, full: true, resumes: true},
		{name: "other weights", stream: running, to: worker(func(w *batonv1.Worker) { w.Fingerprint.Weights = "other" }), resumes: true},
		{name: "another tokenizer", stream: running, to: foreign},
		{name: "a release that cannot resume", stream: running, to: worker(func(w *batonv1.Worker) { w.Resumes = false })},
		{name: "a context that would cut the output", stream: running, to: smaller, resumes: true},
		{name: "a context that holds the output", stream: Stream{Previous: same, TargetLength: 512}, to: smaller, resumes: true, migrates: true},
		{name: "an external engine", stream: running, to: external, resumes: true, migrates: true},
		{name: "an external engine and a grammar", stream: Stream{Previous: same, HasGrammar: true}, to: external},
		{name: "before the first token", stream: Stream{TargetLength: 1 << 20, HasGrammar: true}, to: external, resumes: true, migrates: true},
		{name: "before the first token, to a full worker", to: same, full: true, resumes: true},
	} {
		resumes := c.stream.CanResumeOn(c.to)
		migrates := c.stream.ShouldMigrateTo(c.to, !c.full)
		if resumes != c.resumes || migrates != c.migrates {
			t.Errorf("%s: resumes %t and migrates %t, want %t and %t", c.name, resumes, migrates, c.resumes, c.migrates)
		}
	}
}

func TestALinkIsTriedAgainHoweverLongTheOtherWorkersTookToFail(t *testing.T) {
	h := historyOf(t, "a:cut@5")
	later := start.Add(time.Minute)
	h.Add(later, Attempt{Worker: &batonv1.Worker{Incarnation: "b"}, Failure: Unreachable, Generated: 5})
	if wait := h.NoWorker(later, false, Limits{}); wait.Pause == 0 || len(h.Excluded()) > 0 {
		t.Errorf("the wait is %+v, and %q are excluded", wait, h.Excluded())
	}
}
