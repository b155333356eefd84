package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/baton/baton/benchmarks/internal/spread"
	"github.com/baton/baton/benchmarks/internal/wait"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/telemetry/stats"
)

const (
	tenantKeys = `keys:
  - light
  - flood
  - {key: limited, concurrency: 1, tokens-per-minute: 1000}
  - {key: four, concurrency: 4}
  - {key: triple, weight: 3}
`
	// lightPause is the time between two requests of the light tenant.
	lightPause = 150 * time.Millisecond
	// bodyBytes is just within a gateway's limit.
	bodyBytes = 8<<20 - 1000
)

// startTenants starts a fleet with tenantKeys. The context has the light tenant's key.
func startTenants(ctx context.Context, e *env, flags []string) (context.Context, *fleet, error) {
	path := filepath.Join(e.baton.Dir, "keys.yaml")
	if err := os.WriteFile(path, []byte(tenantKeys), 0o600); err != nil {
		return ctx, nil, err
	}
	ctx = withKey(ctx, "light")
	f, err := startFleet(ctx, e.baton, append(flags, "--api-key-file", path))
	return ctx, f, err
}

// flood is so many clients that all send one request at once. An endless one is ended after -arm.
type flood struct {
	name    string
	clients int
	endless bool
	floodRequest
}

// floodsOf returns the floods. The scale multiplies the clients of those that aim at memory.
func floodsOf(scale int) []flood {
	const completions, chats = "/v1/completions", "/v1/chat/completions"
	const endless = `{"prompt": "Once upon a time", "ignore_eos": true, "max_tokens": 1000000, `
	stream := func(key, more string) floodRequest {
		return floodRequest{key: key, path: completions, body: []byte(endless + more + `"stream": true}`)}
	}
	slow := stream("flood", `"n": 128, "logprobs": 20, `)
	slow.bytesPerSecond = 100_000
	stalled := stream("flood", `"n": 128, "logprobs": 20, `)
	stalled.readsNothing = true

	overHTTP := func(key, path, before, item, after string) floodRequest {
		return floodRequest{key: key, path: path, body: []byte(before + strings.Repeat(item, bodyBytes/len(item)) + after)}
	}
	overGRPC := func(method string, body []byte) floodRequest {
		return floodRequest{key: "flood", path: method, overGRPC: true, body: body}
	}
	const words = "The quick brown fox jumps over the lazy dog. "
	ids := field(new(batonv1.GenerateRequest), "prompt_token_ids", bytes.Repeat([]byte{1}, bodyBytes))
	emptyMessage := field(new(batonv1.ChatRequest), "messages", nil)
	longMessage := field(new(batonv1.ChatRequest), "messages", slices.Concat(
		field(new(batonv1.ChatMessage), "role", []byte("user")),
		field(new(batonv1.ChatMessage), "content", bytes.Repeat([]byte(words), bodyBytes/len(words)))))
	const generate, chat = batonv1.InferenceService_Generate_FullMethodName, batonv1.InferenceService_Chat_FullMethodName
	const message = `{"messages": [{"role": "user", "content": "`

	return []flood{
		{"n 128, on a key with limits", 1, true, stream("limited", `"n": 128, `)},
		{"n 128", 3, true, stream("flood", `"n": 128, `)},
		{"Endless streams", 400, true, stream("flood", "")},
		{"n 128 with logprobs, read at 100 KB/s", scale, true, slow},
		{"n 128 with logprobs, never read", 8 * scale, true, stalled},
		{"n 128 with logprobs, not streamed", scale, true,
			floodRequest{key: "flood", path: completions, body: []byte(endless + `"n": 128, "logprobs": 20}`)}},
		{"8 MiB of token ids, concurrency 4", 16 * scale, false, overHTTP("four", completions, `{"prompt": [`, "1,", "1]}")},
		{"8 MiB of token ids", 16 * scale, false, overHTTP("flood", completions, `{"prompt": [`, "1,", "1]}")},
		{"8 MiB of token ids, gRPC", 16 * scale, false, overGRPC(generate, ids)},
		{"8 MiB of empty messages, REST", scale, false, overHTTP("flood", "/baton/v1/chat", `{"messages": [`, "{},", "{}]}")},
		{"8 MiB of empty messages, gRPC", scale, false, overGRPC(chat, bytes.Repeat(emptyMessage, bodyBytes/len(emptyMessage)))},
		{"8 MiB chats", 4 * scale, false, overHTTP("flood", chats, message, words, `"}]}`)},
		{"8 MiB chats, REST", 4 * scale, false, overHTTP("flood", "/baton/v1/chat", message, words, `"}]}`)},
		{"8 MiB chats, gRPC", 4 * scale, false, overGRPC(chat, longMessage)},
	}
}

// field returns one length-delimited field of a message in wire format, which is quicker than to build millions of items.
func field(of proto.Message, name protoreflect.Name, value []byte) []byte {
	number := of.ProtoReflect().Descriptor().Fields().ByName(name).Number()
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), value)
}

// simFloodsTrial holds a light tenant to its objective, and each process to 512 MiB, beside floods of ten times the size.
func simFloodsTrial(ctx context.Context, e *env) error {
	ctx, f, err := startTenants(ctx, e, simFlags(e.profile, 1, 1))
	if err != nil {
		return err
	}
	defer f.stop()
	r := newReport("floods: a light tenant's short chats beside each flood; simulated %s", e.profile)
	return errors.Join(measureFloods(ctx, e, f, r, floodsOf(10), stats.Milliseconds(ttftObjective)), r.print())
}

// realFloodsTrial holds a light tenant to twice its unloaded TTFT and one chunk.
func realFloodsTrial(ctx context.Context, e *env) error {
	ctx, f, err := startTenants(ctx, e, e.realFlags())
	if err != nil {
		return err
	}
	defer f.stop()
	batch := 0
	for _, w := range f.workers {
		batch = max(batch, int(w.GetCapacity().GetBatchTokens()))
	}
	chunk, err := f.generateAlone(ctx, wordTokens(seeded(1, 0), batch+1), 1)
	if err != nil {
		return err
	}
	unloaded, err := sendLightly(ctx, f, time.After(e.arm))
	if err != nil {
		return err
	}
	r := newReport("real-floods: a light tenant's short chats beside each flood\n%s: %s", e.model, f.placements())
	r.row("Unloaded", "p95 TTFT %.0f ms; a chunk of %d tokens takes %.0f ms", p95(unloaded), batch, chunk.ttftMS())
	e.figures.add("Unloaded: p95 TTFT (ms)", p95(unloaded), 0)
	e.figures.add("A chunk (ms)", chunk.ttftMS(), 0)
	return errors.Join(measureFloods(ctx, e, f, r, floodsOf(1), 2*p95(unloaded)+chunk.ttftMS()), r.print())
}

func p95(values []float64) float64 { return stats.Rank(slices.Sorted(slices.Values(values)), 95) }

func measureFloods(ctx context.Context, e *env, f *fleet, r report, floods []flood, ttftLimitMS float64) error {
	for _, one := range floods {
		ttfts, results, err := runFlood(ctx, f, one, e.arm)
		if err != nil {
			return fmt.Errorf("%s: %w", one.name, err)
		}
		r.row(fmt.Sprintf("%d × %s", one.clients, one.name), "p95 TTFT %.0f ms (median %.0f, of %d), %s; %s",
			p95(ttfts), spread.Median(ttfts), len(ttfts), atMost(math.Round(ttftLimitMS)).judge(p95(ttfts)), describeResults(one, results))
		e.figures.add(one.name+": p95 TTFT (ms)", p95(ttfts), 0)
		if err := f.awaitIdle(ctx); err != nil {
			return err
		}
	}
	gateway, err := f.gatewayProcess(ctx)
	if err != nil {
		return err
	}
	names := map[int32]string{gateway.Pid: "the gateway"}
	for _, w := range f.workers {
		names[w.GetPid()] = w.GetId()
	}
	for _, pid := range slices.Sorted(maps.Keys(names)) {
		peak, err := peakMiB(pid)
		if err != nil {
			return fmt.Errorf("%s has ended, or this is not Linux: %w", names[pid], err)
		}
		verdict := ""
		if f.workers[0].GetSimulated() || pid == gateway.Pid {
			verdict = atMost(512).judge(peak)
		}
		r.row("Peak memory of "+names[pid], "%.0f MiB  %s", peak, verdict)
		e.figures.add("Peak memory of "+names[pid]+" (MiB)", peak, 0)
	}
	return nil
}

// runFlood returns the light tenant's TTFTs during a flood, and how the flood's requests ended.
func runFlood(ctx context.Context, f *fleet, one flood, length time.Duration) (ttfts []float64, results []floodResult, err error) {
	floodCtx, stop := context.WithCancel(metadata.NewOutgoingContext(ctx, nil))
	defer stop()
	results = make([]floodResult, one.clients)
	var clients sync.WaitGroup
	for i := range results {
		clients.Go(func() {
			var err error
			results[i], err = one.send(floodCtx, f)
			if floodCtx.Err() != nil && results[i].status == "" {
				results[i].status = "waiting"
			} else if err != nil {
				results[i].status = "BROKEN"
			}
		})
	}
	over := make(chan time.Time)
	go func() {
		defer close(over)
		if one.endless {
			time.Sleep(length)
			stop()
		}
		clients.Wait()
	}()
	ttfts, err = sendLightly(ctx, f, over)
	stop()
	<-over
	return ttfts, results, err
}

// sendLightly sends short chats, one at a time, until the channel is ready. It returns their TTFTs in milliseconds.
func sendLightly(ctx context.Context, f *fleet, until <-chan time.Time) (ttfts []float64, err error) {
	for {
		if err := wait.Sleep(ctx, lightPause); err != nil {
			return nil, err
		}
		got, err := f.chat(ctx, &batonv1.ChatRequest{
			Messages:   []*batonv1.ChatMessage{{Role: "user", Content: "hi"}},
			Parameters: &batonv1.Parameters{MaxTokens: new(int32(2)), IgnoreEos: true},
			// Nothing of the prompt is cached.
			CacheHints: &batonv1.CacheHints{CacheSalt: time.Now().String()},
		})
		if err != nil {
			return nil, fmt.Errorf("the light tenant was refused: %w", err)
		}
		ttfts = append(ttfts, got.ttftMS())
		select {
		case <-until:
			return ttfts, nil
		default:
		}
	}
}

func describeResults(one flood, results []floodResult) string {
	counts := map[string]int{}
	var slowest time.Duration
	for _, result := range results {
		counts[result.status]++
		slowest = max(slowest, result.afterBody)
	}
	var parts []string
	for _, status := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%d × %s", counts[status], status))
	}
	if !one.endless {
		parts = append(parts, fmt.Sprintf("at most %.2f s after the body, %s", slowest.Seconds(), atMost(1).judge(slowest.Seconds())))
	}
	return strings.Join(parts, ", ")
}

var peakResident = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)

// peakMiB returns the most resident memory that a process has had.
func peakMiB(pid int32) (float64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	match := peakResident.FindSubmatch(status)
	if match == nil {
		return 0, cmp.Or(err, errors.New("it has no memory"))
	}
	kibibytes, err := strconv.ParseFloat(string(match[1]), 64)
	return kibibytes / 1024, err
}
