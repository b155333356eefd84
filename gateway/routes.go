package gateway

import (
	"net/http"
	"regexp"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/gateway/internal/anthropic"
	"github.com/baton/baton/gateway/internal/api"
	"github.com/baton/baton/gateway/internal/openai"
	"github.com/baton/baton/gateway/internal/responses"
)

// handleFrontEnds registers the routes of OpenAI's, Anthropic's and vLLM's APIs, and the reply to every unknown route.
func handleFrontEnds(mux *http.ServeMux, g guard) {
	asOpenAI := func(handler http.HandlerFunc) http.Handler { return g.admitted(handler, openai.Fail) }
	asAnthropic := func(handler http.HandlerFunc) http.Handler { return g.admitted(handler, anthropic.Fail) }

	completions := openai.New(g.backend)
	mux.Handle("POST /v1/chat/completions", asOpenAI(completions.Chat))
	mux.Handle("POST /v1/completions", asOpenAI(completions.Complete))
	mux.Handle("POST /tokenize", asOpenAI(completions.Tokenize))
	mux.Handle("POST /detokenize", asOpenAI(completions.Detokenize))

	responsesAPI := responses.FrontEnd{Backend: g.backend}
	mux.Handle("POST /v1/responses", asOpenAI(responsesAPI.Create))
	mux.Handle("POST /v1/responses/input_tokens", asOpenAI(responsesAPI.CountTokens))

	messages := anthropic.New(g.backend)
	mux.Handle("POST /v1/messages", asAnthropic(messages.Create))
	mux.Handle("POST /v1/messages/count_tokens", asAnthropic(messages.CountTokens))

	withoutPrompt := func(forOpenAI, forAnthropic http.HandlerFunc) http.Handler {
		return byClient(g.identified(forOpenAI, openai.Fail), g.identified(forAnthropic, anthropic.Fail))
	}
	mux.Handle("GET /v1/models", withoutPrompt(completions.ListModels, messages.ListModels))
	mux.Handle("GET /v1/models/{id...}", withoutPrompt(completions.GetModel, messages.GetModel))

	openAINotFound := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { openai.Fail(w, noRoute(r)) })
	anthropicNotFound := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { anthropic.Fail(w, noRoute(r)) })
	mux.Handle("/v1/", withoutPrompt(openAINotFound, anthropicNotFound))
	mux.Handle("/", byClient(openAINotFound, anthropicNotFound))
}

// prefillPath is the one route whose requests are admitted as prefills ahead.
const prefillPath = "/baton/v1/prefill"

// handleREST registers the REST form of the gRPC API. The routes that are named here take a prompt.
func handleREST(mux *http.ServeMux, g guard, rest *rest) {
	for _, path := range []string{"generate", "generate/stream", "chat", "chat/stream", "tokenize", "detokenize", "prefill"} {
		mux.Handle("POST /baton/v1/"+path, g.admitted(http.HandlerFunc(rest.serveWithPrompt), rest.fail))
	}
	mux.Handle("/baton/v1/", http.MaxBytesHandler(g.identified(rest, rest.fail), smallMessageBytes))
}

// byClient is for the routes that both APIs have. Anthropic's clients name a version in every request.
func byClient(forOpenAI, forAnthropic http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Anthropic-Version") != "" {
			forAnthropic.ServeHTTP(w, r)
		} else {
			forOpenAI.ServeHTTP(w, r)
		}
	})
}

const knownRoutes = "use POST /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, /v1/messages/count_tokens, " +
	"/tokenize or /detokenize; GET /v1/models; or the routes under /baton/v1/, such as POST /baton/v1/generate, /baton/v1/chat and " +
	"/baton/v1/prefill, which GET /openapi.json lists"

var (
	otherModality  = regexp.MustCompile(`/(embed|embeddings?|rerank|reranking|score|images|audio)(/|$)`)
	storedResponse = regexp.MustCompile(`^/v1/(responses/|conversations)`)
)

// noRoute returns the error for a request that no route takes.
func noRoute(r *http.Request) *api.Error {
	problem := "no such route"
	switch {
	case otherModality.MatchString(r.URL.Path):
		problem = "Baton generates only text, and does not serve embeddings, rerank, images or audio"
	case storedResponse.MatchString(r.URL.Path):
		problem = "no such route, since Baton stores no responses or conversations"
	}
	return &api.Error{Code: codes.NotFound, Message: problem + "; " + knownRoutes}
}
