package inprocess

import (
	"context"
	"io"
	"math"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/baton/baton/gateway"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy/route"
	"github.com/baton/baton/services/telemetry/stats"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/sim"
)

// stageOfPlace has the places where a test can inject a delay, and the stage in which the delay must show.
var stageOfPlace = map[string]string{
	"OpenAI's body":      "admit",
	"REST's body":        "admit",
	"the tokenizer":      "tokenize",
	"a slot for decode":  "queue",
	"a slot for prefill": "queue",
	"a chunk":            "prefill",
	"the export":         "transfer",
	"the import":         "transfer",
	"the step":           "first_step",
}

// delayed is an engine that calls at before each kind of work, so that a test can inject a delay there.
type delayed struct {
	engine.Engine
	at func(place string)
}

func (d delayed) Vocabulary() engine.Vocabulary {
	return delayedVocabulary{d.Engine.Vocabulary(), d.at}
}

func (d delayed) Compute(ctx context.Context, spans []engine.Span) ([][]float32, error) {
	d.at(map[bool]string{true: "the step", false: "a chunk"}[spans[0].Logits])
	return d.Engine.Compute(ctx, spans)
}

func (d delayed) Export(slot, start, end int) ([]byte, error) {
	d.at("the export")
	return d.Engine.Export(slot, start, end)
}

func (d delayed) Import(slot, start, end int, state []byte) error {
	d.at("the import")
	return d.Engine.Import(slot, start, end, state)
}

type delayedVocabulary struct {
	engine.Vocabulary
	at func(place string)
}

func (d delayedVocabulary) Tokenize(text ...string) []int32 {
	d.at("the tokenizer")
	return d.Vocabulary.Tokenize(text...)
}

type delayedBody struct {
	io.Reader
	at func()
}

func (d delayedBody) Read(p []byte) (int, error) {
	d.at()
	return d.Reader.Read(p)
}

// withDelay returns a cluster that has served one request, with a delay in one place.
func withDelay(t *testing.T, place string, delay time.Duration) *cluster {
	armed := make(chan struct{}, 1)
	at := func(here string) {
		if here == place {
			select {
			case <-armed:
				time.Sleep(delay)
			default:
			}
		}
	}
	c := newCluster(t, "", gateway.Config{Split: route.Always})
	all := map[string]*worker{}
	for _, role := range []string{roles.Prefill, roles.Decode} {
		w, load := c.start(workers.Config{Role: role}, func(context.Context) (engine.Engine, func(), error) {
			opened, err := sim.Open(sim.Config{Prefill: role == roles.Prefill, TokenBytes: 16})
			return delayed{opened, at}, func() {}, err
		})
		load()
		all[role] = w
	}
	armed <- struct{}{}
	var releasing sync.WaitGroup
	defer releasing.Wait()
	if role, ok := strings.CutPrefix(place, "a slot for "); ok {
		held := all[role].holdAt(0)
		other := c.begin(inClass("batch", greedy(seeded(5), 1)))
		held.await(t)
		releasing.Go(func() {
			c.awaitLoad(all[role], "has both requests", holding(2))
			at(place)
			held.open()
			other.result()
		})
	}
	path := "/v1/completions"
	body := `{"prompt": "` + strings.Repeat("a", 200) + `", "max_tokens": 20, "ignore_eos": true}`
	bodyPlace := "OpenAI's body"
	if place == "REST's body" {
		path = "/baton/v1/generate"
		body = `{"prompt": "abc", "parameters": {"max_tokens": 20}}`
		bodyPlace = place
	}
	slowBody := delayedBody{strings.NewReader(body), func() { at(bodyPlace) }}
	request := testkit.Must(http.NewRequestWithContext(t.Context(), http.MethodPost, c.url+path, slowBody))
	// The client then reads the body only once the gateway has the header, and so has started its clock.
	request.Header.Set("Expect", "100-continue")
	client := &http.Client{Transport: &http.Transport{ExpectContinueTimeout: testkit.Patience}}
	defer client.CloseIdleConnections()
	response, err := client.Do(request)
	check(t, err)
	check(t, response.Body.Close())
	if response.StatusCode != http.StatusOK {
		t.Fatalf("the status is %s", response.Status)
	}
	return c
}

func (c *cluster) activity(ctx context.Context) (*batonv1.Activity, error) {
	return batonv1.NewOperatorServiceClient(c.conn).GetActivity(ctx, &batonv1.GetActivityRequest{Class: "interactive"})
}

// dominatedByDelay returns the activity of a request whose delay in one place was more than twice the rest of its TTFT, and that delay.
// How long the rest takes depends on the machine and its load, so the delay is raised until it is long enough.
func dominatedByDelay(t *testing.T, place string) (*batonv1.Activity, time.Duration) {
	for delay := 250 * time.Millisecond; delay < testkit.Patience/2; delay *= 3 {
		c := withDelay(t, place, delay)
		activity := testkit.Must(c.activity(t.Context()))
		restMs := activity.GetTtft().GetPercentilesMs().GetMax() - stats.Milliseconds(delay)
		if restMs < stats.Milliseconds(delay)/2 {
			return activity, delay
		}
	}
	t.Fatal("the TTFT was always far longer than the delay")
	return nil, 0
}

func TestADelayShowsInItsStageAndNoOther(t *testing.T) {
	for place, want := range stageOfPlace {
		t.Run(place, func(t *testing.T) {
			t.Parallel()
			activity, delay := dominatedByDelay(t, place)
			d := activity.GetDiagnosis()
			sum := 0.0
			for stage, ms := range stats.EachStage(d.GetStagesMs()) {
				sum += ms
				if stage == want && ms < stats.Milliseconds(delay) || stage != want && ms > stats.Milliseconds(delay)/2 {
					t.Errorf("with a delay of %s, %s took %.1f ms", delay, stage, ms)
				}
			}
			if ttft := activity.GetTtft().GetPercentilesMs().GetMax(); d.GetStage() != want || d.GetAdvice() == "" || math.Abs(sum-ttft) > 0.01 {
				t.Errorf("the diagnosis of %.3f ms is %v", ttft, d)
			}
		})
	}
}
