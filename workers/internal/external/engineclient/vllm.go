package engineclient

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
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// vllm is vLLM's protocol. A hand-off is sequential: the prefill server computes the prompt, and its reply holds the ticket
// (kv_transfer_params), with which the decode server then reads the KV over NIXL.
type vllm struct {
	*Server
	// plainHealth is set once the server has turned out to lack /health_generate, the health check that runs the model.
	plainHealth atomic.Bool
	// pieces caches the text of single tokens by their id. The vocabulary bounds its size.
	pieces sync.Map
}

const completions = "v1/completions"

func (v *vllm) describe(ctx context.Context) error {
	version, err := query[struct{ Version string }](ctx, v.conn, "version", nil)
	if err != nil {
		return err
	}
	m, err := v.conn.scrape(ctx)
	setting := func(name string) string { return m.label("vllm:cache_config_info", name) }
	number := func(name string) int {
		// A setting that is missing, or is Python's None, gives 0, which means unknown.
		value, _ := strconv.Atoi(setting(name))
		return value
	}
	v.Version = version.Version
	v.Caches = setting("enable_prefix_caching") != "False"
	v.KVTokens = cmp.Or(number("kv_cache_size_tokens"), number("num_gpu_blocks")*number("block_size"))
	v.Fingerprint.KvType = setting("cache_dtype")
	// Only servers with equal state formats are paired. It names the version, because NIXL refuses a peer of another version,
	// and it names NIXL, because a decode server without it would silently ignore tickets.
	v.Fingerprint.StateFormat = "vllm " + v.Version
	if m.hasAny("vllm:nixl_") {
		v.Fingerprint.StateFormat += " with NIXL"
	}
	return err
}

func (v *vllm) CheckHealth(ctx context.Context) error {
	if !v.plainHealth.Load() {
		err := v.conn.send(ctx, "health_generate", nil)
		if !hasStatus(err, http.StatusNotFound) {
			return err
		}
		v.plainHealth.Store(true)
	}
	return v.conn.send(ctx, "health", nil)
}

func (v *vllm) ReadLoad(ctx context.Context) (*batonv1.EngineServer, error) {
	m, err := v.conn.scrape(ctx)
	return &batonv1.EngineServer{
		Waiting: m.gauge(add, "vllm:num_requests_waiting"), Running: m.gauge(add, "vllm:num_requests_running"),
		KvUsageRatio: m.gauge(math.Max, "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
	}, err
}

func (v *vllm) Detokenize(ctx context.Context, tokens []int32) (string, error) {
	reply, err := query[struct{ Prompt string }](ctx, v.conn, "detokenize", encode(struct {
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
	*samplingParams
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
			Sampled []float64            `json:"token_logprobs"`
			Top     []map[string]float64 `json:"top_logprobs"`
		}
	}
	Usage struct {
		// Details is sent only by a server that runs with --enable-prompt-tokens-details.
		Details *struct {
			Cached int32 `json:"cached_tokens"`
		} `json:"prompt_tokens_details"`
	}
	Transfer json.RawMessage `json:"kv_transfer_params"`
}

func (r *vllmReply) cacheHits() *batonv1.CacheHits {
	if r.Usage.Details == nil {
		return nil
	}
	return &batonv1.CacheHits{MemoryTokens: r.Usage.Details.Cached}
}

func (v *vllm) Prefill(ctx context.Context, r Request, sendTicket func(*batonv1.Ticket) error) (*batonv1.CacheHits, error) {
	started := time.Now()
	// Older versions free the blocks at once if the one generated token is an end token, so min_tokens rules that out.
	reply, err := call[vllmReply](ctx, v.conn, completions, encode(vllmBody{
		Model: v.Model, Prompt: r.Prompt, MaxTokens: 1, MinTokens: 1, Salt: hashedSalt(r),
		Transfer: json.RawMessage(`{"do_remote_decode": true, "do_remote_prefill": false}`),
	}))
	if err != nil {
		return nil, err
	}
	ticket := &batonv1.Ticket{Prefill: durationpb.New(time.Since(started)), Cache: reply.cacheHits()}
	if isUsableTicket(reply.Transfer) {
		ticket.Data = reply.Transfer
	}
	return reply.cacheHits(), sendTicket(ticket)
}

var digit = regexp.MustCompile(`\d`)

// isUsableTicket reports false for a ticket that a decode server would ignore, or that would fail an assertion in its scheduler.
func isUsableTicket(ticket json.RawMessage) bool {
	var t struct {
		Remote  bool            `json:"do_remote_prefill"`
		Blocks  json.RawMessage `json:"remote_block_ids"`
		Engine  string          `json:"remote_engine_id"`
		Request string          `json:"remote_request_id"`
		Host    string          `json:"remote_host"`
		Port    int             `json:"remote_port"`
		Mode    string          `json:"transfer_mode"`
	}
	if json.Unmarshal(ticket, &t) != nil {
		return false
	}
	// The block ids may be a list or a list of lists. Either has a block if it has a digit.
	hasBlocks := digit.Match(t.Blocks)
	hasSource := t.Engine != "" && t.Request != "" && t.Host != "" && t.Port > 0
	return t.Remote && hasBlocks && hasSource && cmp.Or(t.Mode, "pull") == "pull"
}

func (v *vllm) body(r Request) []byte {
	p := r.Sampling.GetParameters()
	rule := r.Sampling.GetRule()
	b := vllmBody{
		Model: v.Model, Prompt: r.Prompt, MaxTokens: p.GetMaxTokens(), MinTokens: p.GetMinTokens(),
		samplingParams: new(samplingParamsOf(r.Sampling)), Seed: p.Seed, TokenIDs: true, Stream: true, Salt: hashedSalt(r), Transfer: r.Ticket,
	}
	b.Options.IncludeUsage = true
	b.Structure.Schema = rule.GetSchema()
	b.Structure.Tag = rule.GetStructuralTag()
	if p.GetLogprobs() {
		b.Logprobs = new(p.GetTopLogprobs())
		b.LogprobsIDs = true
	}
	return encode(b)
}

// Generate holds the last chunk back until the usage, which is the next event, has given the cache hits.
// vLLM aborts a request whose connection closes, so an early return needs no further call.
func (v *vllm) Generate(ctx context.Context, r Request, emit func(Chunk) error) error {
	var last *Chunk
	for event, err := range stream[vllmReply](ctx, v.conn, completions, v.body(r)) {
		if last != nil {
			// The answer is complete, so an error here costs only the cache hits. After a hand-off they are left out,
			// because versions differ in which server's cache they count.
			if err == nil && r.Ticket == nil {
				last.Cache = event.cacheHits()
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
		return v.conn.endedEarly()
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
		return chunk, v.conn.statusError(http.StatusInternalServerError, "the answer ended with "+choice.Finish)
	}
	if !p.GetLogprobs() {
		return chunk, nil
	}
	if len(choice.Logprobs.Sampled) != len(chunk.Tokens) || len(choice.Logprobs.Top) != len(chunk.Tokens) {
		return chunk, v.conn.protocolError("it did not give each token its log probability")
	}
	for i, token := range chunk.Tokens {
		logprob, err := v.logprobOf(ctx, token, choice.Logprobs.Sampled[i], choice.Logprobs.Top[i], int(p.GetTopLogprobs()))
		if err != nil {
			return chunk, err
		}
		chunk.Logprobs = append(chunk.Logprobs, logprob)
	}
	return chunk, nil
}

// logprobOf converts a sampled token's log probability, and those of the count likeliest tokens in top, which names them "token_id:N".
func (v *vllm) logprobOf(
	ctx context.Context, token int32, logprob float64, top map[string]float64, count int,
) (*batonv1.TokenLogprob, error) {
	sampled := &batonv1.TokenLogprob{TokenId: token, Logprob: logprob}
	for name, logprob := range top {
		id, err := strconv.ParseInt(strings.TrimPrefix(name, "token_id:"), 10, 32)
		if err != nil {
			return nil, v.conn.protocolError("it does not name tokens by their ids")
		}
		sampled.Top = append(sampled.Top, &batonv1.TokenLogprob{TokenId: int32(id), Logprob: logprob})
	}
	slices.SortFunc(sampled.Top, func(a, b *batonv1.TokenLogprob) int {
		return cmp.Or(cmp.Compare(b.GetLogprob(), a.GetLogprob()), cmp.Compare(a.GetTokenId(), b.GetTokenId()))
	})
	// vLLM adds the sampled token to the likeliest ones, which can make one more than was asked for.
	sampled.Top = sampled.GetTop()[:min(len(sampled.GetTop()), count)]
	for _, each := range append([]*batonv1.TokenLogprob{sampled}, sampled.GetTop()...) {
		piece, err := v.piece(ctx, each.GetTokenId())
		if err != nil {
			return nil, err
		}
		each.Piece = piece
	}
	return sampled, nil
}

// piece returns the text of one token. It asks the server only the first time.
func (v *vllm) piece(ctx context.Context, token int32) ([]byte, error) {
	if known, ok := v.pieces.Load(token); ok {
		return known.([]byte), nil
	}
	text, err := v.Detokenize(ctx, []int32{token})
	if err != nil {
		return nil, err
	}
	v.pieces.Store(token, []byte(text))
	return []byte(text), nil
}
