package route

import (
	"fmt"

	"github.com/dustin/go-humanize/english"
)

// term is one part of an option's cost. option.go has the formula.
type term int

const (
	firstToken term = iota
	missedObjective
	ownStream
	decoding
	stalledStreams
	laterStreams
	otherPrompts
	repeatedPrefix
	throttling
	idleKVSpace
	termCount
)

// whyCheaper names the term in which the chosen option saves the most over the other.
func whyCheaper(chosen, other *option) string {
	decisive := firstToken
	saving := func(t term) float64 { return other.terms[t] - chosen.terms[t] }
	for t := range termCount {
		if saving(t) > saving(decisive) {
			decisive = t
		}
	}
	if saving(decisive) <= 0 {
		return "both routes cost the same"
	}
	switch decisive {
	case missedObjective:
		return "the TTFT objective is at less risk"
	case ownStream:
		return "other prompts on " + other.decoder.GetId() + " would stall this stream"
	case decoding:
		return fmt.Sprintf("the stream costs less on %s than on %s", chosen.decoder.GetId(), other.decoder.GetId())
	case stalledStreams:
		return whomItStalls(other)
	case laterStreams:
		return "it keeps " + other.prefiller.GetId() + " free for streams that come later"
	case otherPrompts:
		return "it holds up other prompts less than on " + other.prefiller.GetId()
	case repeatedPrefix:
		return chosen.prefiller.GetId() + " is already computing this prefix"
	case throttling:
		return "it does less work on a throttled GPU"
	case idleKVSpace:
		return "a wait for prefill would leave KV space on " + other.decoder.GetId() + " idle"
	default:
		return "the first token comes sooner"
	}
}

// whomItStalls says what the router knows of the requests that an option would hold up. A worker's report can be a moment old.
func whomItStalls(o *option) string {
	d := o.decoder
	if isSplit := o.prefiller != d.prefillEstimate; isSplit {
		return fmt.Sprintf("a hand-off from %s to %s would hold up their other requests more", o.prefiller.GetId(), d.GetId())
	}
	held := english.Plural(d.choices(), "other request", "")
	if streams := int(d.Work.GetStreams()); streams > 0 {
		held = english.Plural(streams, "stream", "")
	}
	return fmt.Sprintf("a prefill would take %.1f ms on %s, last seen with %s", 1000*o.stall, d.GetId(), held)
}
