package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"testing"
	"time"

	"github.com/baton/baton/benchmarks/internal/scripted"
	"github.com/baton/baton/services/openaiclient"
	"github.com/baton/baton/services/testkit"
)

func scriptedClient(t *testing.T, script scripted.Script) (*client, *scripted.Server) {
	server := scripted.Start(script)
	t.Cleanup(server.Close)
	api := openaiclient.New(server.Base(), "", &http.Transport{DisableKeepAlives: true})
	return &client{replicas: []replica{{api: api}}, prompts: rand.New(rand.NewPCG(0, 0)), inFlight: []int{0}}, server
}

func TestABurstSendsDistinctPromptsAndNeedsEveryToken(t *testing.T) {
	c, server := scriptedClient(t, scripted.Script{})
	testkit.Must(together(3, 8, 4)(t.Context(), c))
	prompts := map[string]bool{}
	for _, request := range server.Requests() {
		prompts[string(request.Prompt)] = true
	}
	if len(prompts) != 3 {
		t.Errorf("the prompts are %v", prompts)
	}
	c, _ = scriptedClient(t, scripted.Script{TokensInChunk: 2})
	_, err := together(3, 8, 4)(t.Context(), c)
	testkit.WantError(t, err, "2 tokens came in place of 4")
}

func TestACancelledStreamKeepsTheTimesOfItsTokens(t *testing.T) {
	c, _ := scriptedClient(t, scripted.Script{Gap: time.Hour})
	ctx, cancel := context.WithCancel(t.Context())
	arrivals, err := c.stream(ctx, c.prompt(8), 2, cancel)
	if len(arrivals) != 1 || !errors.Is(err, context.Canceled) {
		t.Errorf("tokens came at %s, with the error %v", arrivals, err)
	}
}
