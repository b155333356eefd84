package retry

import (
	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Stream is what decides which decode workers can continue a prompt.
type Stream struct {
	// Previous is the worker that generated the latest token. It is nil before the first token, when any worker can take the prompt.
	Previous *batonv1.Worker
	// TargetLength is the context that the prompt and its longest allowed output need.
	TargetLength int
	// HasGrammar is set if a JSON format or tool calls constrain the output.
	HasGrammar bool
}

// CanResumeOn reports whether a worker can continue the stream at all. After a failure, such a worker is taken as a last resort.
func (s Stream) CanResumeOn(w *batonv1.Worker) bool {
	if s.Previous == nil {
		return true
	}
	// The grammar of a vLLM or SGLang server cannot start in the middle of an output.
	if s.HasGrammar && w.GetServer() != nil {
		return false
	}
	return w.GetResumes() && w.GetFingerprint().GetTokenizer() == s.Previous.GetFingerprint().GetTokenizer()
}

// SameWeights reports whether a worker runs the same model as the worker that generated the latest token.
func (s Stream) SameWeights(w *batonv1.Worker) bool {
	return s.Previous == nil || kvtransfer.Root(w.GetFingerprint(), "") == kvtransfer.Root(s.Previous.GetFingerprint(), "")
}

// EnoughContext reports whether a worker lets the output grow as long as the previous worker would have.
func (s Stream) EnoughContext(w *batonv1.Worker) bool {
	reachable := min(int(s.Previous.GetCapacity().GetContextTokens()), s.TargetLength)
	return int(w.GetCapacity().GetContextTokens()) >= reachable
}

// ShouldMigrateTo reports whether the stream should leave a draining worker for w. The draining worker still serves the stream and
// there is no way back, so the move must cost nothing: w must be able to start at once, and must give the same output.
func (s Stream) ShouldMigrateTo(w *batonv1.Worker, hasFreeSlot bool) bool {
	return hasFreeSlot && s.CanResumeOn(w) && s.SameWeights(w) && s.EnoughContext(w)
}

// CanMigrateLiveTo reports whether a stream with one choice can go on while w copies its KV, and then give the same output there.
func (s Stream) CanMigrateLiveTo(w *batonv1.Worker) bool {
	bothCan := s.Previous.GetMigratesLive() && w.GetMigratesLive()
	return bothCan && kvtransfer.Compatible(s.Previous.GetFingerprint(), w.GetFingerprint()) == nil && s.EnoughContext(w)
}
