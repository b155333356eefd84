package policy

import (
	"cmp"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

func parse[M proto.Message](t *testing.T, message M, text string) M {
	testkit.Check(t, prototext.Unmarshal([]byte(text), message))
	return message
}

func TestAdviceNamesTheCauseAndNoOther(t *testing.T) {
	const (
		prefill  = "stages_ms {prefill: 1800, queue: 200}"
		queue    = "stages_ms {prefill: 200, queue: 1800}"
		pending  = " pending {class: 2} pending {class: 2} pending {class: 2}"
		prompts  = " pending {class: 2 seconds: 1} pending {class: 2 seconds: 1} pending {class: 2 seconds: 1}"
		batch    = " pending {class: 3} pending {class: 3} pending {class: 3}"
		fullNode = "worker {capacity {slots: 4} load {running: 4 waiting: 3}}"
	)
	for name, c := range map[string]struct {
		// The slow prompts have 1,000 tokens unless tokens says otherwise. The others have 1,000, of which usualCached are cached.
		slow                string
		tokens, usualCached int32
		lostWorker          bool
		// reports are the workers' presences, which hold during the whole wait.
		reports            []string
		keys               map[string]KeyUse
		cause, says, omits string
	}{
		"long prompts": {slow: prefill, cause: "prefill", says: "1,000 tokens to compute"},
		"prompts that no cache hit would have helped": {
			slow: prefill, tokens: 42_000, usualCached: 900, cause: "prefill", says: "42,000 tokens to compute, and the others 100", omits: "cache",
		},
		"the usual hit": {slow: prefill + " cache {disk_tokens: 800}", usualCached: 900, cause: "prefill", omits: "cache"},
		"misses with room in the stores": {
			slow: prefill, usualCached: 900, reports: []string{"worker {capacity {store_bytes: 100} load {cached_bytes: 25}}"},
			cause: "cache_miss", says: "more than 25% full", omits: "--kv",
		},
		"misses with a full store": {
			slow: prefill, usualCached: 900, reports: []string{`worker {id: "p" capacity {store_bytes: 100} load {cached_bytes: 97}}`},
			cause: "cache_miss", says: "0 of 1,000 tokens cached, and the others 900. The cache of p is 97% full",
		},
		"misses with room on the disk": {
			slow: prefill, usualCached: 900, cause: "cache_miss", omits: "--kv",
			reports: []string{"worker {capacity {store_bytes: 100 disk_bytes: 900} load {cached_bytes: 99 disk_bytes: 9}}"},
		},
		"misses on an external engine": {slow: prefill, usualCached: 900, reports: []string{"worker {}"}, cause: "cache_miss", omits: "full"},
		"a throttled GPU":              {slow: prefill + ` throttled_workers: "p1"`, cause: "throttled_gpu", says: "A GPU of p1 is"},
		"a slow transfer":              {slow: `stages_ms {transfer: 2000} throttled_workers: "p1"`, cause: "transfer", says: "--kv-wire"},
		"a cold start":                 {slow: queue + " cold_start_ms: 1500", cause: "cold_start", says: "/readyz"},
		"an endpoint":                  {slow: `route: "remote"`, cause: "remote", says: "fallback endpoint"},
		"a queue on decode for prefill": {
			slow: queue, reports: []string{fullNode + "work {awaited_tokens: 9000" + pending + "}", "work {" + prompts + "}"},
			cause: "prefill_backlog", says: "Add prefill workers", omits: "Add decode",
		},
		"prompts of one key": {
			slow: queue, reports: []string{"work {" + prompts + "}"}, keys: map[string]KeyUse{"long": {1, 8}, "chatty": {9, 2}},
			cause: "prefill_backlog", says: `The key "long" took 80% of the computed prompt tokens`, omits: "decode",
		},
		"a queue on decode for the link": {
			slow: "stages_ms {transfer: 200, queue: 1800}", reports: []string{fullNode + "work {awaited_tokens: 9000" + pending + "}"},
			cause: "slow_link", says: "--kv-wire", omits: "Add",
		},
		"streams in every slot": {
			slow: queue, reports: []string{fullNode + "work {streams: 4" + pending + "}"}, keys: map[string]KeyUse{"a": {5, 1}, "b": {5, 9}},
			cause: "decode_slots", says: "--decode-slots", omits: "key",
		},
		"streams of one key": {
			slow: queue, reports: []string{fullNode + "work {streams: 4" + pending + "}"}, keys: map[string]KeyUse{"a": {1, 9}, "bulk": {9, 1}},
			cause: "decode_slots", says: `The key "bulk" took 90%`,
		},
		"streams in all KV space": {
			slow: queue, reports: []string{"worker {capacity {slots: 8} load {running: 2 waiting: 3}} work {streams: 2" + pending + "}"},
			cause: "kv_space", says: "--decode-context", omits: "--decode-slots",
		},
		"a queue of a less urgent class": {
			slow: queue, reports: []string{fullNode + "work {streams: 4" + batch + "}"}, cause: "queue", omits: "Add",
		},
		"a frozen worker whose last report had a queue": {
			slow: queue, lostWorker: true, reports: []string{"work {" + prompts + "}"}, cause: "worker_failure", omits: "Add",
		},
		"a slow step alone": {slow: "stages_ms {first_step: 2000}", cause: "first_step", says: "faster device", omits: "Add"},
		"a slow step among streams": {
			slow: "stages_ms {first_step: 2000}", reports: []string{"work {streams: 30}"}, cause: "first_step", says: "Add decode workers",
		},
	} {
		slow := FirstToken{
			Record: parse(t, new(batonv1.Record), "ttft_ms: 2000 "+c.slow), PromptTokens: int(cmp.Or(c.tokens, 1000)), LostWorker: c.lostWorker,
		}
		circumstances := Circumstances{Objective: time.Second, Keys: c.keys}
		for _, report := range c.reports {
			presence := parse(t, new(batonv1.Presence), report)
			slow.Queues.Add(QueuesOf(presence.GetWorker(), presence.GetWork(), Interactive), 2)
			circumstances.Workers = append(circumstances.Workers, presence.GetWorker())
		}
		usual := parse(t, new(batonv1.Record), "ttft_ms: 50 stages_ms {tokenize: 50}")
		usual.Cache = &batonv1.CacheHits{PeerTokens: c.usualCached}
		var all FirstTokens
		for range 2 {
			var part FirstTokens
			part.Add(slow)
			for range 19 {
				part.Add(FirstToken{Record: usual, PromptTokens: 1000})
			}
			all.Merge(&part)
		}
		d := Diagnose(&all, circumstances)
		saysTooMuch := c.omits != "" && strings.Contains(d.GetAdvice(), c.omits)
		if d.GetCause() != c.cause || d.GetRequests() != 2 || d.GetShare() < 0.89 || !strings.Contains(d.GetAdvice(), c.says) || saysTooMuch {
			t.Errorf("%s gave %v", name, d)
		}
	}
}

func TestAWaitWithinTheObjectiveNeedsNoRemedy(t *testing.T) {
	var all FirstTokens
	if d := Diagnose(&all, Circumstances{}); d != nil {
		t.Errorf("no requests gave %v", d)
	}
	all.Add(FirstToken{Record: parse(t, new(batonv1.Record), "ttft_ms: 25 stages_ms {first_step: 25}")})
	d := Diagnose(&all, Circumstances{Objective: time.Second})
	if d.GetStage() != "first_step" || !strings.HasSuffix(d.GetAdvice(), "within the objective of 1s, so it needs no change.") {
		t.Errorf("one quick request gave %v", d)
	}
}
