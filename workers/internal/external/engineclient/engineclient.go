// Package engineclient drives an external engine: a vLLM or SGLang server that a worker talks to over HTTP.
//
// Unlike an in-process engine, such a server does its own batching, and moves KV straight to another server of its kind.
// Baton only carries a ticket from the prefill server to the decode server, which tells the latter where to get the KV.
package engineclient

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/url"
	"slices"

	"google.golang.org/grpc/codes"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// These are the values of Config.Engine.
const (
	VLLM   = "vllm"
	SGLang = "sglang"
)

// Config says how to reach a server, and which role it has.
type Config struct {
	Engine string
	// URL is the server's root, without /v1.
	URL *url.URL
	Key string
	// Model chooses among the models that the server lists. If it lists none of that name, its first is used.
	Model   string
	Prefill bool
	// Host is the name or address under which other servers reach this one.
	Host string
}

// Info is what a server reports about itself. A size that it does not report is 0.
type Info struct {
	Engine, Version, Model string
	Fingerprint            *batonv1.Fingerprint
	// ContextTokens is the longest prompt that the server takes.
	ContextTokens, KVTokens, Slots, BatchTokens, Vocabulary int
	// NeedsPeer is set if the server can answer only together with a server of the other role.
	NeedsPeer bool
	// Caches is set if the server has a prefix cache.
	Caches bool
}

// Request asks for one sequence.
type Request struct {
	Prompt   []int32
	Sampling *batonv1.Sampling
	// Salt keeps one tenant's cached prefixes apart from another's.
	Salt string
	// Ticket, if set, is the data of the ticket that Prefill produced on another server.
	Ticket []byte
}

// Chunk is the output that one event of a stream brought. Its text has only whole characters, so part of it may belong to earlier tokens.
type Chunk struct {
	Tokens []int32
	Text   string
	// Logprobs has an entry for each token, if the request asked for them.
	Logprobs []*batonv1.TokenLogprob
	Finish   batonv1.FinishReason
	// Cache is set on at most one chunk of a stream.
	Cache *batonv1.CacheHits
}

// protocol has the calls in which vLLM and SGLang differ.
type protocol interface {
	// describe fills in the parts of the Server's Info that need the engine's own routes.
	describe(ctx context.Context) error
	// Generate streams one sequence to emit. If it returns no error, the last chunk had a finish reason.
	Generate(ctx context.Context, r Request, emit func(Chunk) error) error
	// Prefill computes a prompt's KV, and returns when the server's part is done. It calls sendTicket once:
	// for SGLang before the prompt is computed, and for vLLM after.
	Prefill(ctx context.Context, r Request, sendTicket func(*batonv1.Ticket) error) (*batonv1.CacheHits, error)
	// Detokenize returns the text of tokens, including that of special tokens.
	Detokenize(ctx context.Context, tokens []int32) (string, error)
	// CheckHealth fails unless the server can compute.
	CheckHealth(ctx context.Context) error
	// ReadLoad returns the server's current load.
	ReadLoad(ctx context.Context) (*batonv1.EngineServer, error)
}

// Server is a running vLLM or SGLang. It is safe for concurrent use.
// Its methods fail with an *Error, unless a context or a callback ended the call.
type Server struct {
	Info
	protocol
	config Config
	conn   *connection
}

// Open connects to a server and asks it about itself. If the server is not up yet, the error's code is Unavailable.
func Open(ctx context.Context, c Config) (*Server, error) {
	s := &Server{Info: Info{Engine: c.Engine}, config: c, conn: newConnection(c)}
	s.protocol = &vllm{Server: s}
	if c.Engine == SGLang {
		s.protocol = &sglang{Server: s}
	}
	if err := s.readInfo(ctx); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Close closes the idle connections to the server.
func (s *Server) Close() { s.conn.client.Close() }

// probeText identifies a tokenizer in the fingerprint, by the tokens that it gives.
const probeText = "The quick brown fox, 12345.\n\tdef f(x): return x**2  # Größe, 東京, 🙂"

// knownServers are the values of a model's owned_by that say for certain which program serves it.
var knownServers = []string{VLLM, SGLang, "baton", "llamacpp"}

func (s *Server) readInfo(ctx context.Context) error {
	type modelCard struct {
		ID      string
		OwnedBy string `json:"owned_by"`
		Length  int    `json:"max_model_len"`
	}
	models, err := query[struct{ Data []modelCard }](ctx, s.conn, "v1/models", nil)
	if err != nil {
		return err
	}
	if len(models.Data) == 0 {
		return &Error{Code: codes.Unavailable, Message: s.Engine + " lists no model yet"}
	}
	model := models.Data[max(0, slices.IndexFunc(models.Data, func(c modelCard) bool { return c.ID == s.config.Model }))]
	if model.OwnedBy != s.Engine && slices.Contains(knownServers, model.OwnedBy) {
		message := fmt.Sprintf("the server is %s, not %s; check --engine and --engine-url", model.OwnedBy, s.Engine)
		return &Error{Code: codes.FailedPrecondition, Message: message}
	}
	s.Model = model.ID
	s.Fingerprint = &batonv1.Fingerprint{Weights: model.ID}
	// A server's length includes the last output token. Baton's context sizes do not, since that token needs no KV.
	s.ContextTokens = model.Length - 1
	if err := s.describe(ctx); err != nil {
		return err
	}
	if s.ContextTokens <= 0 {
		return &Error{Code: codes.FailedPrecondition, Message: s.Engine + " does not tell the length of its context; check --engine-url"}
	}
	tokens, err := s.Tokenize(ctx, probeText, true)
	if err != nil {
		return err
	}
	s.Fingerprint.Tokenizer = fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, tokens)))
	return s.CheckHealth(ctx)
}

// tokenizeBody is the body of /tokenize, which is the same for both engines.
type tokenizeBody struct {
	Model               string            `json:"model"`
	Prompt              *string           `json:"prompt,omitempty"`
	AddSpecialTokens    *bool             `json:"add_special_tokens,omitempty"`
	Messages            []Message         `json:"messages,omitempty"`
	Tools               []json.RawMessage `json:"tools,omitempty"`
	Variables           json.RawMessage   `json:"chat_template_kwargs,omitempty"`
	AddGenerationPrompt *bool             `json:"add_generation_prompt,omitempty"`
}

// Chat is the input of the server's chat template. Tools and calls are JSON as in OpenAI's API.
type Chat struct {
	Messages  []Message
	Tools     []json.RawMessage
	Variables json.RawMessage
	// NoGenerationPrompt leaves out the opening of the assistant's next turn.
	NoGenerationPrompt bool
}

// Message is one message of a Chat.
type Message struct {
	Role       string            `json:"role"`
	Content    string            `json:"content"`
	Name       string            `json:"name,omitempty"`
	ToolCallID string            `json:"tool_call_id,omitempty"`
	ToolCalls  []json.RawMessage `json:"tool_calls,omitempty"`
	// SGLang reads earlier reasoning from reasoning_content, and vLLM's /tokenize from reasoning. TokenizeChat fills that in.
	Reasoning     string `json:"reasoning_content,omitempty"`
	VLLMReasoning string `json:"reasoning,omitempty"`
}

// Tokenize returns the tokens of a text. With addBOS, they begin with the BOS token if the model uses one.
func (s *Server) Tokenize(ctx context.Context, text string, addBOS bool) ([]int32, error) {
	return s.tokenize(ctx, tokenizeBody{Prompt: &text, AddSpecialTokens: &addBOS})
}

// TokenizeChat applies the server's own chat template.
func (s *Server) TokenizeChat(ctx context.Context, chat Chat) ([]int32, error) {
	body := tokenizeBody{Messages: slices.Clone(chat.Messages), Tools: chat.Tools, Variables: chat.Variables}
	if chat.NoGenerationPrompt {
		// SGLang takes this field only with a Jinja template, so it is sent only when it is needed.
		body.AddGenerationPrompt = new(false)
	}
	for i, m := range body.Messages {
		if s.Engine == VLLM {
			body.Messages[i].VLLMReasoning = m.Reasoning
		}
	}
	return s.tokenize(ctx, body)
}

func (s *Server) tokenize(ctx context.Context, body tokenizeBody) ([]int32, error) {
	body.Model = s.Model
	reply, err := query[struct{ Tokens []int32 }](ctx, s.conn, "tokenize", encode(body))
	return reply.Tokens, err
}
