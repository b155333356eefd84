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
	// TokensInChunk is 1 if it is not set.
	TokensInChunk int
	// RefuseEvery, if set, refuses each so-manyth request.
	RefuseEvery int
	ChatOnly    bool
}

// Server is running until Close.
type Server struct {
	*httptest.Server
	script Script

	mu       sync.Mutex
	requests []Request
}

// Request is one that was received.
type Request struct {
	Prompt    json.RawMessage
	Messages  json.RawMessage
	MaxTokens int `json:"max_tokens"`
	// Sent is when each chunk of tokens really went out.
	Sent []time.Duration `json:"-"`
}

// Start listens on loopback.
func Start(script Script) *Server {
	s, mux := &Server{script: script}, http.NewServeMux()
	mux.HandleFunc("POST /v1/chat/completions", s.answer)
	if !script.ChatOnly {
		mux.HandleFunc("POST /v1/completions", s.answer)
	}
	s.Server = httptest.NewServer(mux)
	return s
}

// Base is its URL for an SDK.
func (s *Server) Base() *url.URL {
	return &url.URL{Scheme: "http", Host: s.Listener.Addr().String(), Path: "/v1"}
}

// Requests returns those so far, and forgets them.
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
	// As many servers do, it sends the role before it has a token.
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
