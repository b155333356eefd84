// Package workload makes the requests of a benchmark or a simulation: from distributions of lengths, a preset or a recorded trace.
// The same Spec and seed always give the same requests.
package workload

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"time"

	"gonum.org/v1/gonum/stat/distuv"
)

const (
	// MaxRequests and maxTokens bound a run's memory.
	MaxRequests = 1_000_000
	maxTokens   = 2_000_000

	defaultInput, defaultOutput = 512, 128
)

// Spec is a workload as the user gives it. A zero field was not given.
type Spec struct {
	Preset string  `json:"preset,omitempty"`
	Trace  string  `json:"trace,omitempty"`
	Input  Lengths `json:"input_tokens,omitzero"`
	Output Lengths `json:"output_tokens,omitzero"`
	// TimeUnit is the unit of the trace's timestamps, such as "ms", and BlockTokens how many tokens each of its hash ids stands for.
	TimeUnit    string `json:"trace_time_unit,omitempty"`
	BlockTokens int    `json:"trace_block_size,omitempty"`
	// LengthScale multiplies every length. MaxInput and MaxOutput then cap the results.
	LengthScale float64 `json:"length_scale,omitempty"`
	MaxInput    int     `json:"max_input_tokens,omitempty"`
	MaxOutput   int     `json:"max_output_tokens,omitempty"`
	// Speed is how many times as fast as recorded a trace is replayed.
	Speed float64 `json:"speed,omitempty"`
	// MaxThinkSeconds caps a conversation's recorded think times, before Speed divides them.
	MaxThinkSeconds float64 `json:"max_think_s,omitempty"`
	// Burst is the coefficient of variation of the gaps between arrivals: 1 is Poisson, and 0 is even.
	Burst    float64 `json:"burst"`
	Requests int     `json:"requests,omitempty"`
	Seconds  float64 `json:"duration_s,omitempty"`
	Seed     uint64  `json:"seed"`
}

func (s Spec) check() error {
	const maxBurst = 20
	switch {
	case s.Trace != "" && s.Preset != "":
		return errors.New("give --trace or --preset, not both")
	case s.Trace+s.Preset != "" && !s.Input.IsZero():
		return errors.New("--input-tokens would replace the prompts of --trace or --preset; use --length-scale or --max-input-tokens")
	case s.Preset != "" && presets[s.Preset] == nil:
		return fmt.Errorf("there is no preset %q; choose from %s", s.Preset, Presets)
	case s.Trace == "" && (s.TimeUnit != "" || s.BlockTokens != 0):
		return errors.New("--trace-time-unit and --trace-block-size need a --trace")
	case s.TimeUnit != "" && timeUnits[s.TimeUnit] == 0:
		return fmt.Errorf("--trace-time-unit must be ns, us, ms, s, min, h or day, not %.20q", s.TimeUnit)
	case s.BlockTokens < 0 || s.BlockTokens > maxTokens:
		return fmt.Errorf("--trace-block-size must be 1 to %d tokens", maxTokens)
	case s.Requests < 0 || s.Requests > MaxRequests:
		return fmt.Errorf("--requests must be 1 to %d", MaxRequests)
	case s.MaxInput < 0 || s.MaxOutput < 0 || !isAmount(s.Seconds) || !isAmount(s.Speed) || !isAmount(s.LengthScale):
		return errors.New("--duration, --speed, --length-scale, --max-input-tokens and --max-output-tokens must be above 0")
	case !isAmount(s.MaxThinkSeconds):
		return errors.New("--max-think-time must be above 0")
	case !(s.Burst >= 0 && s.Burst <= maxBurst):
		return fmt.Errorf("--burst must be 0 to %d", maxBurst)
	}
	return nil
}

// isAmount reports whether x is finite and not negative.
func isAmount(x float64) bool { return x >= 0 && !math.IsInf(x, 0) }

// CheckRate refuses a rate so high or so low that its arrivals would not fit a time.Duration.
func CheckRate(rate float64) error {
	if !(rate >= 1e-3 && rate <= 1e6) {
		return fmt.Errorf("--rate must be 0.001 to 1000000 requests a second, not %g", rate)
	}
	return nil
}

// Source makes the requests of a Spec.
type Source struct {
	Spec
	// Digest identifies the trace's content.
	Digest string `json:"trace_sha256,omitempty"`
	// Notes say what reading the trace left out or assumed.
	Notes []string `json:"-"`

	recorded trace
}

// Open checks the spec, and reads its trace if it has one.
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
		recorded, err := readTrace(spec.Trace, spec.Requests, units{timeUnits[spec.TimeUnit], spec.BlockTokens})
		if err != nil {
			return nil, fmt.Errorf("--trace %s: %w", spec.Trace, err)
		}
		s.recorded = recorded
		s.Digest = recorded.digest()
		for _, note := range recorded.notes {
			s.Notes = append(s.Notes, "The trace: "+note+".")
		}
	}
	switch {
	case spec.TimeUnit != "" && !s.Timed():
		return nil, errors.New("--trace-time-unit needs a --trace with a column or field called timestamp")
	case s.HasConversations():
		s.MaxThinkSeconds = cmp.Or(s.MaxThinkSeconds, defaultMaxThink.Seconds())
		s.Notes = append(s.Notes, s.conversationNotes()...)
	case spec.MaxThinkSeconds > 0:
		return nil, errors.New("--max-think-time needs a --trace of conversations")
	case spec.Speed > 0 && !s.Timed():
		return nil, errors.New("--speed needs a --trace with timestamps; use --rate")
	}
	return s, nil
}

// conversationNotes say how the conversations are replayed, and where that departs from the recording.
func (s *Source) conversationNotes() []string {
	turns := s.recorded.requests
	var shortened, cut int
	for _, r := range turns {
		if r.Think.Seconds() > s.MaxThinkSeconds {
			shortened++
		}
		if s.MaxInput > 0 && math.Round(float64(r.Input)*cmp.Or(s.LengthScale, 1)) > float64(s.MaxInput) {
			cut++
		}
	}
	notes := []string{
		fmt.Sprintf("The trace: %d turns in %d conversations. Each turn follows the last one's answer and a think time, "+
			"even if that one failed. A rate counts turns, and a concurrency counts conversations.", len(turns), turns[len(turns)-1].Conversation),
		"The trace: unless their hash ids are global, conversations share only tools and system prompts, where those are equally long.",
	}
	if shortened > 0 {
		notes = append(notes, fmt.Sprintf("The trace: %d think times are cut to %g s; see --max-think-time.", shortened, s.MaxThinkSeconds))
	}
	if cut > 0 {
		notes = append(notes, fmt.Sprintf("The trace: --max-input-tokens cuts what is new from %d turns, which adds cache hits; "+
			"--length-scale does not.", cut))
	}
	return notes
}

// Describe names the workload in a few words, for a report.
func (s *Source) Describe() string {
	switch {
	case s.Trace != "":
		return "the trace " + filepath.Base(s.Trace)
	case s.Preset != "":
		return "the preset " + s.Preset
	default:
		return fmt.Sprintf("prompts of %s tokens and answers of %s", s.Input, s.Output)
	}
}

// HasConversations reports whether the source is a trace of conversations, whose turns wait for each other.
func (s *Source) HasConversations() bool { return s.recorded.hasConversations() }

// AtLeast returns a source that repeats its conversations to make so many turns, unless the spec says how long a run is.
func (s *Source) AtLeast(turns int) *Source {
	longer := *s
	if s.Requests == 0 && s.Seconds == 0 {
		longer.Requests = max(turns, len(s.recorded.requests))
	}
	return &longer
}

// SteadySeconds is how long conversations must keep starting for most of the run to have the full rate of turns.
// The load builds up meanwhile, because a conversation's later turns come long after its start. It is 0 for any other source.
func (s *Source) SteadySeconds() float64 {
	const typicalTPOT, buildUps = 20 * time.Millisecond, 5
	if !s.HasConversations() {
		return 0
	}
	turns := slices.Clone(s.recorded.requests)
	for i := range turns {
		s.resize(&turns[i])
	}
	return buildUps * meanTurnDelay(turns, typicalTPOT)
}

// Timed reports whether the source is a trace with timestamps.
func (s *Source) Timed() bool { return s.recorded.timed }

// HasText reports whether the prompts are real text.
func (s *Source) HasText() bool { return s.recorded.hasText() }

// ReplayRate is the mean rate at which a timed trace is replayed. It is 0 for any other source.
func (s *Source) ReplayRate() float64 { return Rate(s.recorded.requests) * cmp.Or(s.Speed, 1) }

// Generate returns the requests of one repeat. They arrive at the given rate, or for a rate of 0 at the trace's own times.
// If the spec gives neither a number of requests nor a duration, they are the whole trace, or else defaultCount requests.
func (s *Source) Generate(rate float64, repeat, defaultCount int) []Request {
	// The random draws do not depend on the rate, so runs at two rates differ in nothing else.
	random := rand.New(rand.NewPCG(s.Seed, uint64(repeat)))
	count := cmp.Or(s.Requests, defaultCount)
	countFromDuration := s.Seconds > 0 && rate > 0
	if countFromDuration {
		count = int(min(math.Ceil(rate*s.Seconds), float64(cmp.Or(s.Requests, MaxRequests))))
	}
	var requests []Request
	switch {
	case s.HasConversations() && (countFromDuration || s.Requests > 0):
		requests = repeatConversations(s.recorded.requests, count)
	case s.Trace != "":
		requests = slices.Clone(s.recorded.requests)
		if countFromDuration {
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
	s.setArrivals(random, requests, rate)
	if late := slices.IndexFunc(requests, func(r Request) bool { return r.At.Seconds() > s.Seconds }); s.Seconds > 0 && late > 0 {
		requests = requests[:late]
	}
	return requests
}

// resize fits a request's lengths and think time to the spec. It scales a prompt part by part, so that shared prefixes stay shared.
func (s *Source) resize(r *Request) {
	r.Think = boundedDuration(min(r.Think.Seconds(), s.MaxThinkSeconds) / cmp.Or(s.Speed, 1))
	scale := func(tokens, limit int) int {
		limit = min(cmp.Or(limit, maxTokens), maxTokens)
		return int(min(float64(limit), max(1, math.Round(float64(tokens)*cmp.Or(s.LengthScale, 1)))))
	}
	r.Output = scale(r.Output, s.MaxOutput)
	r.Input = 0
	parts := make([]Part, 0, len(r.Parts))
	unscaled := 0
	for _, part := range r.Parts {
		unscaled += part.Tokens
		if tokens := scale(unscaled, s.MaxInput) - r.Input; tokens > 0 {
			parts = append(parts, Part{part.ID, tokens})
			r.Input += tokens
		}
	}
	r.Parts = parts
	if r.Input != unscaled {
		// The real text no longer has the length that was asked for, so made-up words take its place.
		r.Messages = nil
	}
}

// setArrivals takes the gaps between arrivals from the trace, or draws them with the spec's burstiness.
// It then stretches them, so that their mean rate is exactly the one that was asked for. Turns arrive with their conversation.
func (s *Source) setArrivals(random *rand.Rand, requests []Request, rate float64) {
	times := make([]float64, len(requests))
	// A trace whose timestamps are all equal cannot be stretched to a rate.
	useTraceTimes := s.Timed() && (rate == 0 || Rate(requests) > 0)
	for i := 1; i < len(times); i++ {
		switch {
		case useTraceTimes:
			times[i] = requests[i].At.Seconds()
		case rate == 0: // all arrive at once
		case requests[i].continues(requests[i-1]):
			times[i] = times[i-1]
		case s.Burst == 0:
			times[i] = times[i-1] + 1
		default:
			times[i] = times[i-1] + distuv.Gamma{Alpha: 1 / (s.Burst * s.Burst), Beta: 1, Src: random}.Rand()
		}
	}
	stretch := 1 / cmp.Or(s.Speed, 1)
	if span := times[len(times)-1]; rate > 0 && span > 0 {
		stretch = float64(lastStart(requests)) / rate / span
	}
	for i, at := range times {
		requests[i].At = boundedDuration(at * stretch)
	}
}

func boundedDuration(seconds float64) time.Duration {
	const longest = 100 * 365 * 24 * time.Hour
	return time.Duration(min(seconds, longest.Seconds()) * float64(time.Second))
}
