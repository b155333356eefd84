package relay

import (
	"slices"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// This file has what differs for workers beside a vLLM or SGLang server.

func besideServer(w *batonv1.Worker) bool { return w.GetServer() != nil }

// servable keeps the decode workers whose engines have what the request asks for.
func (g *generation) servable(decoders []*batonv1.Worker) ([]*batonv1.Worker, error) {
	if g.perPrompt() > 1 && len(decoders) > 0 {
		decoders = slices.DeleteFunc(decoders, func(w *batonv1.Worker) bool { return w.GetServer().GetNeedsPrefill() })
		if len(decoders) == 0 {
			return nil, Unsupported("n", "this model's decode servers take one answer for each hand-off, so send several requests")
		}
	}
	// A server's grammar cannot begin in the middle.
	if g.former != nil && (g.form.GetCalls() != nil || formats.IsJSON(g.Parameters.GetResponseFormat())) {
		decoders = slices.DeleteFunc(decoders, besideServer)
	}
	return decoders, nil
}

// handedOver reports whether KV came from a prefill worker.
func handedOver(report *batonv1.DecodeReport) bool {
	return report.GetKvBytes() > 0 || report.GetByTicket()
}

// unknown names the record's fields that a server keeps to itself.
func unknown(report *batonv1.DecodeReport) []string {
	fields := []string{"preemptions", "drafted_tokens", "accepted_tokens"}
	if report.GetByTicket() {
		fields = append(fields, "kv_bytes")
	}
	if report.GetPromptTokensComputed() == 0 {
		fields = append(fields, "prompt_tokens_on_decode")
	}
	return fields
}
