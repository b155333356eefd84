// Package remote speaks to a vLLM or SGLang server, which batches by itself and moves KV by tickets.
package remote

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/openaiclient"
)

// The engines.
const (
	VLLM   = "vllm"
	SGLang = "sglang"
)

const (
	// queryTimeout is for a call that generates nothing.
	queryTimeout = 30 * time.Second
	// idleLimit is under the 5 s after which both servers close a connection.
	idleLimit = 4 * time.Second
	maxIdle   = 256
)

// Config names a server.
type Config struct {
	Engine string
	// URL is its root.
	URL *url.URL
	Key string
	// Model chooses among the models that it lists. If it lists none of that name, its first is taken.
	Model   string
	Prefill bool
	// Host is how other servers reach it.
	Host string
}

// Info is what a server has told of itself. A size that it keeps to itself is 0.
type Info struct {
	Engine, Version, Model string
	Fingerprint            *batonv1.Fingerprint
	// ContextTokens is the longest prompt.
	ContextTokens, KVTokens, Slots, BatchTokens, Vocabulary int
	// NeedsPeer is set if it answers only together with a server of the other role.
	NeedsPeer bool
	// Caches is set if it keeps prefixes.
	Caches bool
}

// Request is one answer.
type Request struct {
	Prompt   []int32
	Sampling *batonv1.Sampling
	Salt     string
	// Ticket, if set, is what Prefill gave on another server.
	Ticket []byte
}

// Chunk is what came at once. Its text is whole characters, so it may belong to earlier tokens.
type Chunk struct {
	Tokens []int32
	Text   string
	// Logprobs, if asked for, has one for each token.
	Logprobs []*batonv1.TokenLogprob
	Finish   batonv1.FinishReason
	// Cache is set on one chunk at most.
	Cache *batonv1.CacheHits
}

// protocol is where the engines differ.
type protocol interface {
	describe(ctx context.Context) error
	// Generate passes on an answer. Without an error, its last chunk has the finish.
	Generate(ctx context.Context, r Request, emit func(Chunk) error) error
	// Prefill calls give once, before or after computing, and returns when the server's part is done.
	Prefill(ctx context.Context, r Request, give func(*batonv1.Ticket) error) (*batonv1.CacheHits, error)
	// Detokenize spells control tokens too.
	Detokenize(ctx context.Context, tokens []int32) (string, error)
	// Check fails unless the server can compute.
	Check(ctx context.Context) error
	// Read returns its present load.
	Read(ctx context.Context) (*batonv1.EngineServer, error)
}

// Server is safe for concurrent use. Its errors are an *Error, unless a context or a callback ended the call.
type Server struct {
	Info
	protocol
	config        Config
	client        *openaiclient.Client
	bootstrapPort int // SGLang's
	// pieces has the text of single tokens, so the vocabulary bounds it.
	pieces sync.Map
}

// Open asks the server about itself. If that is not up yet, the error's code is Unavailable.
func Open(ctx context.Context, c Config) (*Server, error) {
	// No proxy is used, so that prompts go to the server and through no other.
	transport := &http.Transport{Proxy: http.ProxyURL(nil), MaxIdleConnsPerHost: maxIdle, IdleConnTimeout: idleLimit}
	s := &Server{Info: Info{Engine: c.Engine}, config: c, client: openaiclient.New(c.URL, c.Key, transport)}
	s.protocol = (&vllm{Server: s})
	if c.Engine == SGLang {
		s.protocol = sglang{s}
	}
	if err := s.learn(ctx); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Close ends its idle connections.
func (s *Server) Close() { s.client.Close() }

// probeText tells tokenizers apart.
const probeText = "The quick brown fox, 12345.\n\tdef f(x): return x**2  # Größe, 東京, 🙂"

func (s *Server) learn(ctx context.Context) error {
	type card struct {
		ID      string
		OwnedBy string `json:"owned_by"`
		Length  int    `json:"max_model_len"`
	}
	models, err := query[struct{ Data []card }](ctx, s, "v1/models", nil)
	if err != nil {
		return err
	}
	if len(models.Data) == 0 {
		return &Error{Code: codes.Unavailable, Message: s.Engine + " lists no model yet"}
	}
	model := models.Data[max(0, slices.IndexFunc(models.Data, func(c card) bool { return c.ID == s.config.Model }))]
	if model.OwnedBy != s.Engine && slices.Contains([]string{VLLM, SGLang, "baton", "llamacpp"}, model.OwnedBy) {
		return &Error{Code: codes.FailedPrecondition, Message: fmt.Sprintf("the server is %s, not %s; check --engine and --engine-url", model.OwnedBy, s.Engine)}
	}
	// The last token needs no place in Baton's contexts, but does in a server's.
	s.Model, s.ContextTokens, s.Fingerprint = model.ID, model.Length-1, &batonv1.Fingerprint{Weights: model.ID}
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
	return s.Check(ctx)
}
