// Package score turns the outcomes of requests into figures: percentiles, attainment, goodput and confidence intervals.
// Measured and simulated runs are scored alike.
package score

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/telemetry/stats"
)

// Sample is the outcome of one request. Its times are in milliseconds, and its latencies count from its scheduled arrival.
type Sample struct {
	// Scheduled is the arrival's time since the start of the run. Late is how long after that the generator sent the request.
	Scheduled float64 `json:"scheduled_ms"`
	Late      float64 `json:"late_ms"`
	Input     int     `json:"input_tokens"`
	Output    int     `json:"output_tokens"`
	Asked     int     `json:"asked_output_tokens"`
	Cached    int     `json:"cached_tokens"`
	Chunks    int     `json:"chunks"`
	// Conversation is the number of the conversation, from 1, if the request is a turn of one.
	Conversation int `json:"conversation,omitempty"`
	// Uncounted is set if the server sent no usage, so that Output counts chunks.
	Uncounted bool            `json:"uncounted,omitempty"`
	TTFT      float64         `json:"ttft_ms"`
	TPOT      float64         `json:"tpot_ms"`
	WorstGap  float64         `json:"worst_gap_ms"`
	Total     float64         `json:"total_ms"`
	Error     string          `json:"error,omitempty"`
	Route     string          `json:"route,omitempty"`
	Stages    *batonv1.Stages `json:"stages_ms,omitempty"`
	Import    *float64        `json:"import_ms,omitempty"`
	KVBytes   int64           `json:"kv_bytes,omitempty"`
	Joules    *float64        `json:"energy_joules,omitempty"`
	Simulated bool            `json:"simulated,omitempty"`
	Gaps      []time.Duration `json:"-"`
}

// Objective has the limits that each request must keep. Gap limits its worst gap between tokens. A zero limit is no limit.
type Objective struct{ TTFT, TPOT, Gap time.Duration }

// Met reports whether a request kept all the limits. A request that failed or was refused never does.
func (o Objective) Met(s Sample) bool {
	within := func(ms float64, limit time.Duration) bool { return limit == 0 || ms <= stats.Milliseconds(limit) }
	return s.Error == "" && within(s.TTFT, o.TTFT) && within(s.TPOT, o.TPOT) && within(s.WorstGap, o.Gap)
}

// Attainment returns the share of the samples that meet the objective.
func (o Objective) Attainment(samples []Sample) float64 {
	met := 0
	for _, s := range samples {
		if o.Met(s) {
			met++
		}
	}
	return float64(met) / float64(max(1, len(samples)))
}

// Class returns the TTFT and ITL that Baton's scheduler should be given, in order to meet this objective.
func (o Objective) Class() policy.Objective {
	return policy.Objective{TTFT: cmp.Or(o.TTFT, policy.Objectives{}.Of(policy.Interactive).TTFT), ITL: cmp.Or(o.Gap, o.TPOT)}
}

// Check refuses a negative limit.
func (o Objective) Check() error {
	if min(o.TTFT, o.TPOT, o.Gap) < 0 {
		return errors.New("an objective cannot be negative; 0 is none")
	}
	return nil
}

type limit struct {
	name  string
	value *time.Duration
}

func (o *Objective) limits() []limit {
	return []limit{{"ttft", &o.TTFT}, {"tpot", &o.TPOT}, {"gap", &o.Gap}}
}

func (o Objective) String() string {
	var parts []string
	for _, l := range o.limits() {
		if *l.value > 0 {
			parts = append(parts, l.name+"="+l.value.String())
		}
	}
	return cmp.Or(strings.Join(parts, "+"), "none")
}

// MarshalText implements encoding.TextMarshaler.
func (o Objective) MarshalText() ([]byte, error) { return []byte(o.String()), nil }

// UnmarshalText reads the form "ttft=2s+gap=300ms".
func (o *Objective) UnmarshalText(text []byte) error {
	*o = Objective{}
	if string(text) == "none" {
		return nil
	}
	for part := range strings.SplitSeq(string(text), "+") {
		name, value, _ := strings.Cut(part, "=")
		duration, err := time.ParseDuration(strings.TrimSpace(value))
		known := false
		for _, l := range o.limits() {
			if strings.EqualFold(strings.TrimSpace(name), l.name) {
				*l.value = duration
				known = true
			}
		}
		if err != nil || !known {
			return fmt.Errorf("%q is not an objective such as ttft=2s+gap=300ms, of ttft, tpot and gap", text)
		}
	}
	return o.Check()
}
