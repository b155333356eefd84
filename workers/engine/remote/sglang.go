package remote

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"math"
	mathrand "math/rand/v2"
	"net/http"
	"sort"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// sglang needs both requests at once. The ticket is a room on the prefill server, in which the two meet.
type sglang struct{ *Server }

const (
	abortLimit = 2 * time.Second
	// maxVocabulary ends the search for a server that refuses no token.
	maxVocabulary = 1 << 21
)

type sglangInfo struct {
	Version       string
	Mode          string `json:"disaggregation_mode"`
	Backend       string `json:"disaggregation_transfer_backend"`
	BootstrapPort int    `json:"disaggregation_bootstrap_port"`
	DecodeCaches  bool   `json:"disaggregation_decode_enable_radix_cache"`
	NoCache       bool   `json:"disable_radix_cache"`
	KVType        string `json:"kv_cache_dtype"`
	PageSize      int    `json:"page_size"`
	KVTokens      int    `json:"max_total_num_tokens"`
	LongestPrompt int    `json:"max_req_input_len"`
	Slots         int    `json:"max_running_requests"`
	Chunk         int    `json:"chunked_prefill_size"`
}

func (s sglang) describe(ctx context.Context) error {
	info, err := query[sglangInfo](ctx, s.Server, "server_info", nil)
	if err != nil {
		return err
	}
	if mode := cmp.Or(info.Mode, "null"); s.config.Prefill != (mode == "prefill") {
		return &Error{Code: codes.FailedPrecondition, Message: fmt.Sprintf("sglang runs with --disaggregation-mode %s, which does not suit this worker's --role", mode)}
	}
	s.Version, s.NeedsPeer, s.bootstrapPort = info.Version, info.Mode == "prefill" || info.Mode == "decode", info.BootstrapPort
	s.ContextTokens, s.KVTokens, s.Slots, s.BatchTokens = cmp.Or(info.LongestPrompt, s.ContextTokens), info.KVTokens, info.Slots, max(0, info.Chunk)
	s.Caches = !info.NoCache && (info.Mode != "decode" || info.DecodeCaches)
	s.Fingerprint.KvType, s.Fingerprint.StateFormat = info.KVType, "sglang "+info.Version
	if s.NeedsPeer {
		s.Fingerprint.StateFormat += fmt.Sprintf(" with %s and pages of %d", info.Backend, info.PageSize)
	}
	// No route tells the size. Gateways need it, since a token beyond it can end the server.
	s.Vocabulary = sort.Search(maxVocabulary, func(token int) bool {
		_, refusal := s.Detokenize(ctx, []int32{int32(token)})
		if refusal != nil && !hasStatus(refusal, http.StatusBadRequest) {
			err = refusal
		}
		return refusal != nil
	}) % maxVocabulary
	return err
}

func (s sglang) Check(ctx context.Context) error {
	return s.send(ctx, "health", nil)
}

func (s sglang) Read(ctx context.Context) (*batonv1.EngineServer, error) {
	m, err := s.scrape(ctx)
	return &batonv1.EngineServer{
		Waiting: m.gauge(add, "sglang:num_queue_reqs", "sglang:num_prefill_bootstrap_queue_reqs", "sglang:num_decode_prealloc_queue_reqs"),
		Running: m.gauge(add, "sglang:num_running_reqs"), KvUsageRatio: m.gauge(math.Max, "sglang:token_usage"),
	}, err
}

func (s sglang) Detokenize(ctx context.Context, tokens []int32) (string, error) {
	reply, err := query[struct{ Text string }](ctx, s.Server, "detokenize", encode(struct {
		Model        string  `json:"model"`
		Tokens       []int32 `json:"tokens"`
		SkipControls bool    `json:"skip_special_tokens"`
	}{s.Model, tokens, false}))
	return reply.Text, err
}

// room is the ticket.
type room struct {
	Host string `json:"bootstrap_host"`
	Port int    `json:"bootstrap_port"`
	Room int64  `json:"bootstrap_room"`
}

type sglangBody struct {
	// ID has a fixed width, since some versions abort by prefix.
	ID       string  `json:"rid"`
	Prompt   []int32 `json:"input_ids"`
	Stream   bool    `json:"stream"`
	Sampling struct {
		drawing
		MaxTokens int32  `json:"max_new_tokens"`
		MinTokens int32  `json:"min_new_tokens"`
		Seed      *int64 `json:"sampling_seed,omitempty"`
		Schema    string `json:"json_schema,omitempty"`
		Tag       string `json:"structural_tag,omitempty"`
	} `json:"sampling_params"`
	Logprobs    bool  `json:"return_logprob,omitempty"`
	LogprobText bool  `json:"return_text_in_logprobs,omitempty"`
	TopLogprobs int32 `json:"top_logprobs_num,omitempty"`
	// Older versions know only the second name.
	Salt     string `json:"cache_salt,omitempty"`
	ExtraKey string `json:"extra_key,omitempty"`
	*room
}

func bodyOf(r Request, in *room) sglangBody {
	p, rule := r.Sampling.GetParameters(), r.Sampling.GetRule()
	b := sglangBody{
		ID: rand.Text(), Prompt: r.Prompt, Stream: true, Logprobs: p.GetLogprobs(), LogprobText: p.GetLogprobs(), TopLogprobs: p.GetTopLogprobs(),
		Salt: saltOf(r), ExtraKey: saltOf(r), room: in,
	}
	s := &b.Sampling
	s.drawing, s.MaxTokens, s.MinTokens, s.Seed, s.Schema, s.Tag = drawingOf(r.Sampling), p.GetMaxTokens(), p.GetMinTokens(), p.Seed, rule.GetSchema(), rule.GetStructuralTag()
	return b
}

// Prefill has the real parameters, since this server samples the first token.
func (s sglang) Prefill(ctx context.Context, r Request, give func(*batonv1.Ticket) error) (hits *batonv1.CacheHits, err error) {
	in := &room{Host: s.config.Host, Port: s.bootstrapPort, Room: mathrand.Int64()}
	if strings.Contains(in.Host, ":") {
		in.Host = "[" + in.Host + "]"
	}
	if err := give(&batonv1.Ticket{Data: encode(in)}); err != nil {
		return nil, err
	}
	// It makes one token, but refuses more than its own context could hold.
	body := bodyOf(r, in)
	body.Sampling.MaxTokens = min(body.Sampling.MaxTokens, int32(s.ContextTokens-len(r.Prompt)+1))
	body.Sampling.MinTokens = min(body.Sampling.MinTokens, body.Sampling.MaxTokens)
	err = s.generate(ctx, body, func(chunk Chunk) error {
		hits = cmp.Or(hits, chunk.Cache)
		return nil
	})
	return hits, err
}

func (s sglang) Generate(ctx context.Context, r Request, emit func(Chunk) error) error {
	var in *room
	if r.Ticket != nil {
		if err := json.Unmarshal(r.Ticket, &in); err != nil {
			return s.protocolError("the ticket is not one of its own")
		}
	}
	return s.generate(ctx, bodyOf(r, in), emit)
}

// generate streams one request, and aborts it on the server unless it reached its finish.
func (s sglang) generate(ctx context.Context, body sglangBody, emit func(Chunk) error) error {
	finished := false
	defer func() {
		if !finished {
			s.abort(ctx, body.ID)
		}
	}()
	answer := sglangAnswer{Server: s.Server, logprobs: body.Logprobs}
	for event, err := range stream[sglangEvent](ctx, s.Server, "generate", encode(body)) {
		if err != nil {
			return err
		}
		chunk, err := answer.next(event)
		if err != nil {
			return err
		}
		finished = chunk.Finish != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED
		if err := emit(chunk); err != nil || finished {
			return err
		}
	}
	return s.endedEarly()
}

// abort frees a request's place at once. SGLang also notices the closed connection, but only after seconds,
// so a failure of this call is not worth reporting.
func (s sglang) abort(ctx context.Context, id string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortLimit)
	defer cancel()
	_ = s.send(ctx, "abort_request", encode(struct {
		ID string `json:"rid"`
	}{id}))
}
