// Package workload makes the requests of a benchmark or a simulation: from lengths, a preset or a recorded trace.
package workload

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/baton/baton/services/openaiclient"
)

const (
	// MaxRequests and maxTokens bound a run's memory.
	MaxRequests = 1_000_000
	maxTokens   = 2_000_000

	defaultInput, defaultOutput = 512, 128
)

// Request is one prompt, and how long its answer is to be.
type Request struct {
	// At is its arrival in an open loop.
	At            time.Duration
	Input, Output int
	// Parts make up the prompt. Two prompts are equal as far as their parts are.
	Parts []Part
	// Messages are its real text, if it has any. Input is then an estimate.
	Messages []openaiclient.Message
}

// Part is a run of tokens.
type Part struct {
	ID     uint64
	Tokens int
}

// Spec is a workload as the user gives it. A zero is "not given".
type Spec struct {
	Preset string  `json:"preset,omitempty"`
	Trace  string  `json:"trace,omitempty"`
	Input  Lengths `json:"input_tokens,omitzero"`
	Output Lengths `json:"output_tokens,omitzero"`
	// LengthScale multiplies every length, before MaxInput and MaxOutput cut it.
	LengthScale float64 `json:"length_scale,omitempty"`
	MaxInput    int     `json:"max_input_tokens,omitempty"`
	MaxOutput   int     `json:"max_output_tokens,omitempty"`
	// Speed is how many times as fast as recorded a trace is replayed.
	Speed float64 `json:"speed,omitempty"`
	// Burst is the coefficient of variation of the gaps between arrivals: 1 is Poisson, and 0 is even.
	Burst    float64 `json:"burst"`
	Requests int     `json:"requests,omitempty"`
	Seconds  float64 `json:"duration_s,omitempty"`
	Seed     uint64  `json:"seed"`
}

func (s Spec) check() error {
	const mostBurst = 20
	switch {
	case s.Trace != "" && s.Preset != "":
		return errors.New("give --trace or --preset, not both")
	case s.Trace+s.Preset != "" && !s.Input.IsZero():
		return errors.New("--input-tokens would replace the prompts of --trace or --preset; use --length-scale or --max-input-tokens")
	case s.Preset != "" && presets[s.Preset] == nil:
		return fmt.Errorf("there is no preset %q; choose from %s", s.Preset, Presets)
	case s.Requests < 0 || s.Requests > MaxRequests:
		return fmt.Errorf("--requests must be 1 to %d", MaxRequests)
	case s.MaxInput < 0 || s.MaxOutput < 0 || !finite(s.Seconds) || !finite(s.Speed) || !finite(s.LengthScale):
		return errors.New("--duration, --speed, --length-scale, --max-input-tokens and --max-output-tokens must be above 0")
	case !(s.Burst >= 0 && s.Burst <= mostBurst):
		return fmt.Errorf("--burst must be 0 to %d", mostBurst)
	}
	return nil
}

func finite(x float64) bool { return x >= 0 && !math.IsInf(x, 0) }

// Source makes a spec's requests.
type Source struct {
	Spec
	// Digest names the trace's content.
	Digest string `json:"trace_sha256,omitempty"`
	// Notes say what reading the trace left out or assumed.
	Notes []string `json:"-"`
	trace
}

// Open checks the spec, and reads its trace.
func Open(spec Spec) (*Source, error) {
	if err := spec.check(); err != nil {
		return nil, err
	}
	s := &Source{Spec: spec}
	if spec.Trace+spec.Preset == "" && s.Input.IsZero() {
		s.Input = Fixed(defaultInput)
	}
	if spec.Trace+spec.Preset == "" && s.Output.IsZero() {
		s.Output = Fixed(defaultOutput)
	}
	if spec.Trace != "" {
		if err := s.readTrace(); err != nil {
			return nil, fmt.Errorf("--trace %s: %w", spec.Trace, err)
		}
	}
	if spec.Speed > 0 && !s.Timed() {
		return nil, errors.New("--speed needs a --trace with timestamps; use --rate")
	}
	return s, nil
}

// Timed reports whether the requests have arrivals of their own.
func (s *Source) Timed() bool { return s.timed }

// Text reports whether the prompts are real text.
func (s *Source) Text() bool { return len(s.requests) > 0 && s.requests[0].Messages != nil }

// OwnRate is the mean rate of a replay, or 0.
func (s *Source) OwnRate() float64 { return Rate(s.requests) * cmp.Or(s.Speed, 1) }

// Rate returns the mean rate of arrivals, or 0 if they all come at once.
func Rate(requests []Request) float64 {
	if len(requests) == 0 || requests[len(requests)-1].At == 0 {
		return 0
	}
	return float64(len(requests)-1) / requests[len(requests)-1].At.Seconds()
}

// CheckRate keeps a schedule within what a Duration holds.
func CheckRate(rate float64) error {
	if !(rate >= 1e-3 && rate <= 1e6) {
		return fmt.Errorf("--rate must be 0.001 to 1000000 requests a second, not %g", rate)
	}
	return nil
}

// Generate returns the requests of one repeat. They arrive at the rate, or for 0 as the trace has them.
// Where the spec does not say how many, they are the whole trace or the usual number.
func (s *Source) Generate(rate float64, repeat, usual int) []Request {
	// What is drawn does not depend on the rate, so runs at two rates differ in nothing else.
	random := rand.New(rand.NewPCG(s.Seed, uint64(repeat)))
	count := cmp.Or(s.Requests, usual)
	if s.Seconds > 0 && rate > 0 {
		count = int(min(math.Ceil(rate*s.Seconds), float64(cmp.Or(s.Requests, MaxRequests))))
	}
	var requests []Request
	switch {
	case s.Trace != "":
		requests = slices.Clone(s.requests)
		if s.Seconds > 0 && rate > 0 {
			requests = requests[:min(count, len(requests))]
		}
	case s.Preset != "":
		requests = presets[s.Preset](random, count)
	default:
		for _, input := range s.Input.draw(random, count) {
			requests = append(requests, Request{Parts: []Part{{random.Uint64(), input}}})
		}
	}
	if !s.Output.IsZero() {
		for i, output := range s.Output.draw(random, len(requests)) {
			requests[i].Output = output
		}
	}
	for i := range requests {
		s.resize(&requests[i])
	}
	s.schedule(random, requests, rate)
	if late := slices.IndexFunc(requests, func(r Request) bool { return r.At.Seconds() > s.Seconds }); s.Seconds > 0 && late > 0 {
		requests = requests[:late]
	}
	return requests
}

// resize scales the parts one by one, so that what prompts share stays shared.
func (s *Source) resize(r *Request) {
	scale := func(tokens, most int) int {
		return int(min(float64(most), max(1, math.Round(float64(tokens)*cmp.Or(s.LengthScale, 1)))))
	}
	room := min(cmp.Or(s.MaxInput, maxTokens), maxTokens)
	parts, whole := make([]Part, 0, len(r.Parts)), 0
	r.Input, r.Output = 0, scale(r.Output, min(cmp.Or(s.MaxOutput, maxTokens), maxTokens))
	for _, part := range r.Parts {
		whole += part.Tokens
		if tokens := scale(whole, room) - r.Input; tokens > 0 {
			parts, r.Input = append(parts, Part{part.ID, tokens}), r.Input+tokens
		}
	}
	r.Parts = parts
	if r.Input != whole {
		// The text no longer has the length that was asked for.
		r.Messages = nil
	}
}

// Shares reports whether any two prompts begin alike.
func Shares(requests []Request) bool {
	seen := map[uint64]bool{}
	for _, r := range requests {
		if seen[r.Parts[0].ID] {
			return true
		}
		seen[r.Parts[0].ID] = true
	}
	return false
}
