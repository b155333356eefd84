package remote

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// vllm prefills first. Its reply has the ticket, by which the decode server then reads the KV.
type vllm struct {
	*Server
	// plainHealth is set once it has turned out to lack the check that runs the model.
	plainHealth atomic.Bool
}

const completions = "v1/completions"

func (v *vllm) describe(ctx context.Context) error {
	version, err := query[struct{ Version string }](ctx, v.Server, "version", nil)
	if err != nil {
		return err
	}
	m, err := v.scrape(ctx)
	setting := func(name string) string { return m.label("vllm:cache_config_info", name) }
	number := func(name string) int {
		// One that is missing, or None, is not known.
		value, _ := strconv.Atoi(setting(name))
		return value
	}
	v.Version, v.Caches = version.Version, setting("enable_prefix_caching") != "False"
	v.KVTokens = cmp.Or(number("kv_cache_size_tokens"), number("num_gpu_blocks")*number("block_size"))
	// NIXL refuses another version. A decode server without it would ignore tickets and say nothing.
	v.Fingerprint.KvType, v.Fingerprint.StateFormat = setting("cache_dtype"), "vllm "+v.Version
	if m.hasAny("vllm:nixl_") {
		v.Fingerprint.StateFormat += " with NIXL"
	}
	return err
}

func (v *vllm) Check(ctx context.Context) error {
	if !v.plainHealth.Load() {
		err := v.send(ctx, "health_generate", nil)
		if !hasStatus(err, http.StatusNotFound) {
			return err
		}
		v.plainHealth.Store(true)
	}
	return v.send(ctx, "health", nil)
}

func (v *vllm) Read(ctx context.Context) (*batonv1.EngineServer, error) {
	m, err := v.scrape(ctx)
	return &batonv1.EngineServer{
		Waiting: m.gauge(add, "vllm:num_requests_waiting"), Running: m.gauge(add, "vllm:num_requests_running"),
		KvUsageRatio: m.gauge(math.Max, "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
	}, err
}

func (v *vllm) Detokenize(ctx context.Context, tokens []int32) (string, error) {
	reply, err := query[struct{ Prompt string }](ctx, v.Server, "detokenize", encode(struct {
		Model  string  `json:"model"`
		Tokens []int32 `json:"tokens"`
	}{v.Model, tokens}))
	return reply.Prompt, err
}

type vllmBody struct {
	Model     string  `json:"model"`
	Prompt    []int32 `json:"prompt"`
	MaxTokens int32   `json:"max_tokens"`
	MinTokens int32   `json:"min_tokens"`
	*drawing
	Seed        *int64 `json:"seed,omitempty"`
	Logprobs    *int32 `json:"logprobs,omitempty"`
	LogprobsIDs bool   `json:"return_tokens_as_token_ids,omitempty"`
	TokenIDs    bool   `json:"return_token_ids,omitempty"`
	Stream      bool   `json:"stream"`
	Options     struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options,omitzero"`
	Structure struct {
		Schema string `json:"json,omitempty"`
		Tag    string `json:"structural_tag,omitempty"`
	} `json:"structured_outputs,omitzero"`
	Salt     string          `json:"cache_salt,omitempty"`
	Transfer json.RawMessage `json:"kv_transfer_params,omitempty"`
}

type vllmReply struct {
	Choices []struct {
		Text     string
		Tokens   []int32 `json:"token_ids"`
		Finish   string  `json:"finish_reason"`
		Logprobs struct {
			Own []float64            `json:"token_logprobs"`
			Top []map[string]float64 `json:"top_logprobs"`
		}
	}
	Usage struct {
		// Only with --enable-prompt-tokens-details.
		Details *struct {
			Cached int32 `json:"cached_tokens"`
		} `json:"prompt_tokens_details"`
	}
	Transfer json.RawMessage `json:"kv_transfer_params"`
}

func (r *vllmReply) hits() *batonv1.CacheHits {
	if r.Usage.Details == nil {
		return nil
	}
	return &batonv1.CacheHits{MemoryTokens: r.Usage.Details.Cached}
}

func (v *vllm) Prefill(ctx context.Context, r Request, give func(*batonv1.Ticket) error) (*batonv1.CacheHits, error) {
	started := time.Now()
	// Older versions keep no blocks if the one token is an end token, which min_tokens rules out.
	reply, err := call[vllmReply](ctx, v.Server, completions, encode(vllmBody{
		Model: v.Model, Prompt: r.Prompt, MaxTokens: 1, MinTokens: 1, Salt: saltOf(r),
		Transfer: json.RawMessage(`{"do_remote_decode": true, "do_remote_prefill": false}`),
	}))
	if err != nil {
		return nil, err
	}
	ticket := &batonv1.Ticket{Prefill: durationpb.New(time.Since(started)), Cache: reply.hits()}
	if usable(reply.Transfer) {
		ticket.Data = reply.Transfer
	}
	return reply.hits(), give(ticket)
}

var digit = regexp.MustCompile(`\d`)

// usable refuses a ticket that a decode server would ignore, or that would fail an assertion in its scheduler.
func usable(ticket json.RawMessage) bool {
	var t struct {
		Remote  bool            `json:"do_remote_prefill"`
		Blocks  json.RawMessage `json:"remote_block_ids"`
		Engine  string          `json:"remote_engine_id"`
		Request string          `json:"remote_request_id"`
		Host    string          `json:"remote_host"`
		Port    int             `json:"remote_port"`
		Mode    string          `json:"transfer_mode"`
	}
	return json.Unmarshal(ticket, &t) == nil && t.Remote && digit.Match(t.Blocks) &&
		t.Engine != "" && t.Request != "" && t.Host != "" && t.Port > 0 && cmp.Or(t.Mode, "pull") == "pull"
}

func (v *vllm) body(r Request) []byte {
	p, rule := r.Sampling.GetParameters(), r.Sampling.GetRule()
	b := vllmBody{
		Model: v.Model, Prompt: r.Prompt, MaxTokens: p.GetMaxTokens(), MinTokens: p.GetMinTokens(), drawing: new(drawingOf(r.Sampling)),
		Seed: p.Seed, TokenIDs: true, Stream: true, Salt: saltOf(r), Transfer: r.Ticket,
	}
	b.Options.IncludeUsage, b.Structure.Schema, b.Structure.Tag = true, rule.GetSchema(), rule.GetStructuralTag()
	if p.GetLogprobs() {
		b.Logprobs, b.LogprobsIDs = new(p.GetTopLogprobs()), true
	}
	return encode(b)
}

// Generate holds the last chunk back until the usage, which is the next event, has given the cache hits.
// vLLM aborts a request whose connection closes, so an early return needs no further call.
func (v *vllm) Generate(ctx context.Context, r Request, emit func(Chunk) error) error {
	var last *Chunk
	for event, err := range stream[vllmReply](ctx, v.Server, completions, v.body(r)) {
		if last != nil {
			// The answer is complete, so an error here costs only the cache hits. After a hand-off they are left out,
			// because versions differ in which server's cache they count.
			if err == nil && r.Ticket == nil {
				last.Cache = event.hits()
			}
			break
		}
		if err != nil {
			return err
		}
		if len(event.Choices) == 0 {
			continue
		}
		chunk, err := v.chunkOf(ctx, event, r.Sampling.GetParameters())
		if err != nil {
			return err
		}
		if chunk.Finish != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED {
			last = &chunk
			continue
		}
		if err := emit(chunk); err != nil {
			return err
		}
	}
	if last == nil {
		return v.endedEarly()
	}
	return emit(*last)
}

func (v *vllm) chunkOf(ctx context.Context, event *vllmReply, p *batonv1.Parameters) (Chunk, error) {
	choice := event.Choices[0]
	chunk := Chunk{Tokens: choice.Tokens, Text: choice.Text}
	switch choice.Finish {
	case "":
	case "stop":
		chunk.Finish = batonv1.FinishReason_FINISH_REASON_STOP
	case "length":
		chunk.Finish = batonv1.FinishReason_FINISH_REASON_LENGTH
	default:
		return chunk, v.statusError(http.StatusInternalServerError, "the answer ended with "+choice.Finish)
	}
	if !p.GetLogprobs() {
		return chunk, nil
	}
	if len(choice.Logprobs.Own) != len(chunk.Tokens) || len(choice.Logprobs.Top) != len(chunk.Tokens) {
		return chunk, v.protocolError("it did not give each token its log probability")
	}
	for i, token := range chunk.Tokens {
		own := &batonv1.TokenLogprob{TokenId: token, Logprob: choice.Logprobs.Own[i]}
		for name, logprob := range choice.Logprobs.Top[i] {
			id, err := strconv.ParseInt(strings.TrimPrefix(name, "token_id:"), 10, 32)
			if err != nil {
				return chunk, v.protocolError("it does not name tokens by their ids")
			}
			own.Top = append(own.Top, &batonv1.TokenLogprob{TokenId: int32(id), Logprob: logprob})
		}
		slices.SortFunc(own.Top, func(a, b *batonv1.TokenLogprob) int {
			return cmp.Or(cmp.Compare(b.GetLogprob(), a.GetLogprob()), cmp.Compare(a.GetTokenId(), b.GetTokenId()))
		})
		// It adds the sampled token to the likeliest.
		own.Top = own.GetTop()[:min(len(own.GetTop()), int(p.GetTopLogprobs()))]
		for _, each := range append([]*batonv1.TokenLogprob{own}, own.GetTop()...) {
			var err error
			each.Piece, err = v.piece(ctx, each.GetTokenId())
			if err != nil {
				return chunk, err
			}
		}
		chunk.Logprobs = append(chunk.Logprobs, own)
	}
	return chunk, nil
}
