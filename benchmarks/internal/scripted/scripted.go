// Package scripted is an OpenAI endpoint with known timing, to check the load generator against.
package scripted

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync"
	"time"
)

// Script says how requests are answered. Times count from a request's arrival.
type Script struct {
	TTFT, Gap time.Duration
	// TokensInChunk is how many tokens each chunk stands for. The default is 1.
	TokensInChunk int
	// RefuseEvery, if set to n, answers every nth request with status 429.
	RefuseEvery int
	// ChatOnly leaves out the completions route.
	ChatOnly bool
}

// Server answers by its script until it is closed.
type Server struct {
	*httptest.Server
	script Script

	mu       sync.Mutex
	requests []Request
}

// Request is a request that the server received.
type Request struct {
	Prompt    json.RawMessage
	Messages  json.RawMessage
	MaxTokens int    `json:"max_tokens"`
	CacheKey  string `json:"prompt_cache_key"`
	// Sent has the time from the request's arrival at which each chunk of tokens was really sent.
	Sent []time.Duration `json:"-"`
}

// Start listens on loopback.
func Start(script Script) *Server {
	s := &Server{script: script}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /v1/chat/completions", s.answer)
	if !script.ChatOnly {
		mux.HandleFunc("POST /v1/completions", s.answer)
	}
	s.Server = httptest.NewServer(mux)
	return s
}

// Base returns the base URL of the server's API.
func (s *Server) Base() *url.URL {
	return &url.URL{Scheme: "http", Host: s.Listener.Addr().String(), Path: "/v1"}
}

// Requests returns the requests that have arrived since the last call.
func (s *Server) Requests() []Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	requests := s.requests
	s.requests = nil
	return requests
}

func (s *Server) answer(w http.ResponseWriter, r *http.Request) {
	arrived := time.Now()
	var request Request
	err := json.NewDecoder(r.Body).Decode(&request)
	size := cmp.Or(s.script.TokensInChunk, 1)
	request.Sent = make([]time.Duration, max(0, request.MaxTokens+size-1)/size)
	s.mu.Lock()
	s.requests = append(s.requests, request)
	number := len(s.requests)
	s.mu.Unlock()
	if err != nil || s.script.RefuseEvery > 0 && number%s.script.RefuseEvery == 0 {
		http.Error(w, `{"error": {"message": "=busy <b>"}}`, http.StatusTooManyRequests)
		return
	}
	send := func(data string) {
		_, _ = io.WriteString(w, "data: "+data+"\n\n")
		_ = http.NewResponseController(w).Flush()
	}
	// Like many real servers, it sends a chunk with only the role before the first token.
	send(`{"choices": [{"delta": {"role": "assistant", "content": ""}}]}`)
	for i := range request.Sent {
		select {
		case <-time.After(time.Until(arrived.Add(s.script.TTFT + time.Duration(i)*s.script.Gap))):
		case <-r.Context().Done():
			return
		}
		s.mu.Lock()
		request.Sent[i] = time.Since(arrived)
		s.mu.Unlock()
		send(`{"choices": [{"delta": {"content": "a"}}]}`)
	}
	send(`{"choices": [{"delta": {}, "finish_reason": "length"}]}`)
	send(fmt.Sprintf(`{"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": %d}}`, request.MaxTokens))
	send("[DONE]")
}
