package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"time"

	"github.com/baton/baton/services/openaiclient"

	"github.com/alecthomas/kong"

	"github.com/baton/baton/cmd/baton/internal/probe"
)

// modelChoice is the model that a client asks for.
type modelChoice struct {
	Model     string `help:"Model or alias (default: the server's only model)." placeholder:"NAME"`
	ModelName string `hidden:""` // so that the settings of `up` serve here too
}

// typed reports whether a flag is on the command line, and not only in the settings.
func typed(line *kong.Context, flag string) bool {
	return slices.ContainsFunc(line.Path, func(p *kong.Path) bool { return p.Flag != nil && p.Flag.Name == flag && !p.Resolved })
}

func (m modelChoice) name(line *kong.Context) string {
	if typed(line, "model") {
		return m.Model
	}
	return cmp.Or(m.ModelName, m.Model)
}

// keyFor withholds the settings' key, which is the gateway's own, from an address on the command line.
func (a app) keyFor(line *kong.Context, addressFlag, key string) string {
	if key != "" && typed(line, addressFlag) && !typed(line, "api-key") {
		a.display.Say("The key in the settings is not sent to a --" + addressFlag + " on the command line; give both in the same place.")
		return ""
	}
	return key
}

type probeCommand struct {
	URL    string `name:"url" help:"Base URL of an OpenAI endpoint, as an SDK takes it." default:"http://127.0.0.1:8000/v1"`
	APIKey string `name:"api-key" help:"The endpoint's key." placeholder:"KEY"`
	modelChoice
	Prompt    string        `help:"What to ask (default: a request for a story, different each time so that no cache helps)." placeholder:"TEXT"`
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
	p := probe.New(probe.Config{URL: base, Key: a.keyFor(line, "url", c.APIKey), Model: c.name(line), Prompt: c.Prompt, MaxTokens: c.MaxTokens, TTFT: c.TTFT, ITL: c.ITL, Timeout: c.Timeout})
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
