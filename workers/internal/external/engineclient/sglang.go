package engineclient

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

// sglang is SGLang's protocol. In a hand-off, the prefill server and the decode server must have the request at the same time.
// The ticket names a bootstrap room on the prefill server, in which the two find each other.
type sglang struct {
	*Server
	bootstrapPort int
}

const (
	abortTimeout = 2 * time.Second
	// maxVocabulary bounds the search for the vocabulary's size. If the server refuses no token id below it, the size is unknown.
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

func (s *sglang) describe(ctx context.Context) error {
	info, err := query[sglangInfo](ctx, s.conn, "server_info", nil)
	if err != nil {
		return err
	}
	mode := cmp.Or(info.Mode, "null")
	if s.config.Prefill != (mode == "prefill") {
		message := fmt.Sprintf("sglang runs with --disaggregation-mode %s, which does not suit this worker's --role", mode)
		return &Error{Code: codes.FailedPrecondition, Message: message}
	}
	s.bootstrapPort = info.BootstrapPort
	s.Version = info.Version
	s.NeedsPeer = mode == "prefill" || mode == "decode"
	s.ContextTokens = cmp.Or(info.LongestPrompt, s.ContextTokens)
	s.KVTokens = info.KVTokens
	s.Slots = info.Slots
	s.BatchTokens = max(0, info.Chunk)
	s.Caches = !info.NoCache && (mode != "decode" || info.DecodeCaches)
	s.Fingerprint.KvType = info.KVType
	s.Fingerprint.StateFormat = "sglang " + info.Version
	if s.NeedsPeer {
		s.Fingerprint.StateFormat += fmt.Sprintf(" with %s and pages of %d", info.Backend, info.PageSize)
	}
	s.Vocabulary, err = s.findVocabularySize(ctx)
	return err
}

// findVocabularySize bisects for the first token id that the server refuses to detokenize, because no route reports the size.
// Gateways need the size, since a token id beyond it can crash the server.
func (s *sglang) findVocabularySize(ctx context.Context) (size int, err error) {
	size = sort.Search(maxVocabulary, func(token int) bool {
		_, refusal := s.Detokenize(ctx, []int32{int32(token)})
		if refusal != nil && !hasStatus(refusal, http.StatusBadRequest) {
			err = refusal
		}
		return refusal != nil
	})
	if size == maxVocabulary {
		return 0, err
	}
	return size, err
}

func (s *sglang) CheckHealth(ctx context.Context) error {
	return s.conn.send(ctx, "health", nil)
}

func (s *sglang) ReadLoad(ctx context.Context) (*batonv1.EngineServer, error) {
	m, err := s.conn.scrape(ctx)
	return &batonv1.EngineServer{
		Waiting: m.gauge(add, "sglang:num_queue_reqs", "sglang:num_prefill_bootstrap_queue_reqs", "sglang:num_decode_prealloc_queue_reqs"),
		Running: m.gauge(add, "sglang:num_running_reqs"), KvUsageRatio: m.gauge(math.Max, "sglang:token_usage"),
	}, err
}

func (s *sglang) Detokenize(ctx context.Context, tokens []int32) (string, error) {
	reply, err := query[struct{ Text string }](ctx, s.conn, "detokenize", encode(struct {
		Model             string  `json:"model"`
		Tokens            []int32 `json:"tokens"`
		SkipSpecialTokens bool    `json:"skip_special_tokens"`
	}{s.Model, tokens, false}))
	return reply.Text, err
}

// room is the content of a ticket: where the two servers of a hand-off find each other.
type room struct {
	Host string `json:"bootstrap_host"`
	Port int    `json:"bootstrap_port"`
	Room int64  `json:"bootstrap_room"`
}

type sglangBody struct {
	// ID must have a fixed length, because some versions abort every request whose id begins with the given one.
	ID       string  `json:"rid"`
	Prompt   []int32 `json:"input_ids"`
	Stream   bool    `json:"stream"`
	Sampling struct {
		samplingParams
		MaxTokens int32  `json:"max_new_tokens"`
		MinTokens int32  `json:"min_new_tokens"`
		Seed      *int64 `json:"sampling_seed,omitempty"`
		Schema    string `json:"json_schema,omitempty"`
		Tag       string `json:"structural_tag,omitempty"`
	} `json:"sampling_params"`
	Logprobs    bool  `json:"return_logprob,omitempty"`
	LogprobText bool  `json:"return_text_in_logprobs,omitempty"`
	TopLogprobs int32 `json:"top_logprobs_num,omitempty"`
	// Salt and ExtraKey have the same value. Older versions know only the second name.
	Salt     string `json:"cache_salt,omitempty"`
	ExtraKey string `json:"extra_key,omitempty"`
	*room
}

func sglangBodyOf(r Request, in *room) sglangBody {
	p := r.Sampling.GetParameters()
	rule := r.Sampling.GetRule()
	b := sglangBody{
		ID: rand.Text(), Prompt: r.Prompt, Stream: true,
		Logprobs: p.GetLogprobs(), LogprobText: p.GetLogprobs(), TopLogprobs: p.GetTopLogprobs(),
		Salt: hashedSalt(r), ExtraKey: hashedSalt(r), room: in,
	}
	b.Sampling.samplingParams = samplingParamsOf(r.Sampling)
	b.Sampling.MaxTokens = p.GetMaxTokens()
	b.Sampling.MinTokens = p.GetMinTokens()
	b.Sampling.Seed = p.Seed
	b.Sampling.Schema = rule.GetSchema()
	b.Sampling.Tag = rule.GetStructuralTag()
	return b
}

// Prefill sends the request's real sampling parameters, because in SGLang the prefill server samples the first token.
func (s *sglang) Prefill(ctx context.Context, r Request, sendTicket func(*batonv1.Ticket) error) (cacheHits *batonv1.CacheHits, err error) {
	in := &room{Host: s.config.Host, Port: s.bootstrapPort, Room: mathrand.Int64()}
	if strings.Contains(in.Host, ":") {
		in.Host = "[" + in.Host + "]"
	}
	if err := sendTicket(&batonv1.Ticket{Data: encode(in)}); err != nil {
		return nil, err
	}
	// The prefill server generates only one token, but it still refuses a max_new_tokens that its own context could not hold.
	body := sglangBodyOf(r, in)
	body.Sampling.MaxTokens = min(body.Sampling.MaxTokens, int32(s.ContextTokens-len(r.Prompt)+1))
	body.Sampling.MinTokens = min(body.Sampling.MinTokens, body.Sampling.MaxTokens)
	err = s.generate(ctx, body, func(chunk Chunk) error {
		cacheHits = cmp.Or(cacheHits, chunk.Cache)
		return nil
	})
	return cacheHits, err
}

func (s *sglang) Generate(ctx context.Context, r Request, emit func(Chunk) error) error {
	var in *room
	if r.Ticket != nil {
		if err := json.Unmarshal(r.Ticket, &in); err != nil {
			return s.conn.protocolError("the ticket is not one of its own")
		}
	}
	return s.generate(ctx, sglangBodyOf(r, in), emit)
}

// generate streams one request, and aborts it on the server unless it reached its finish.
func (s *sglang) generate(ctx context.Context, body sglangBody, emit func(Chunk) error) error {
	finished := false
	defer func() {
		if !finished {
			s.abort(ctx, body.ID)
		}
	}()
	chunker := sglangChunker{conn: s.conn, logprobs: body.Logprobs}
	for event, err := range stream[sglangEvent](ctx, s.conn, "generate", encode(body)) {
		if err != nil {
			return err
		}
		chunk, err := chunker.next(event)
		if err != nil {
			return err
		}
		finished = chunk.Finish != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED
		if err := emit(chunk); err != nil || finished {
			return err
		}
	}
	return s.conn.endedEarly()
}

// abort frees a request's place at once. SGLang also notices the closed connection, but only after seconds,
// so a failure of this call is not worth reporting.
func (s *sglang) abort(ctx context.Context, id string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
	defer cancel()
	_ = s.conn.send(ctx, "abort_request", encode(struct {
		ID string `json:"rid"`
	}{id}))
}
