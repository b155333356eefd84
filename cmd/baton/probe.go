package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/alecthomas/kong"

	"github.com/baton/baton/cmd/baton/internal/probe"
	"github.com/baton/baton/services/openaiclient"
)

type probeCommand struct {
	URL    string `name:"url" help:"Base URL of an OpenAI endpoint, as an SDK takes it." default:"http://127.0.0.1:8000/v1"`
	APIKey string `name:"api-key" help:"The endpoint's key." placeholder:"KEY"`
	modelChoice
	Prompt    string        `help:"@prompt" placeholder:"TEXT"`
	MaxTokens int           `help:"Longest answer." default:"32"`
	TTFT      time.Duration `name:"ttft" help:"Objective for the 95th percentile of TTFT; 0 is none." default:"1s"`
	ITL       time.Duration `name:"itl" help:"Objective for the 95th percentile of ITL; 0 is none." default:"100ms"`
	Count     int           `help:"Requests to send, one after another." default:"1"`
	Timeout   time.Duration `help:"Longest time for one request." default:"2m"`
	JSON      bool          `name:"json" help:"Print JSON."`
	Export    string        `help:"Probe until interrupted, and serve the results at /metrics on this address." placeholder:"ADDRESS"`
	Interval  time.Duration `help:"With --export, the time from one probe to the next." default:"15s"`
	exposureFlags
}

func (c *probeCommand) Run(ctx context.Context, a app, line *kong.Context) error {
	const maxCount = 10_000
	base, err := openaiclient.ParseURL(c.URL)
	switch {
	case err != nil:
		return fmt.Errorf("--url %w", err)
	case c.Count < 1 || c.Count > maxCount:
		return fmt.Errorf("--count must be 1 to %d", maxCount)
	case c.MaxTokens < 1 || c.Timeout <= 0 || c.Interval <= 0:
		return errors.New("--max-tokens, --timeout and --interval must be above 0")
	case c.TTFT < 0 || c.ITL < 0:
		return errors.New("an objective cannot be negative; 0 is none")
	}
	p := probe.New(probe.Config{
		URL:       base,
		Key:       keyForURL(a, line, c.APIKey),
		Model:     c.name(line),
		Prompt:    c.Prompt,
		MaxTokens: c.MaxTokens,
		TTFT:      c.TTFT,
		ITL:       c.ITL,
		Timeout:   c.Timeout,
	})
	if c.Export == "" {
		return p.Report(ctx, c.Count, c.JSON, os.Stdout)
	}
	if err := c.allow("--export", c.Export, false, metricsRemedy); err != nil {
		return err
	}
	listener, err := listen("--export", c.Export)
	if err != nil {
		return err
	}
	return p.Export(ctx, listener, c.Interval, a.logger(slog.LevelInfo))
}
