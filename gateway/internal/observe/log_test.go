package observe

import (
	"bytes"
	"log/slog"
	"testing"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

// Package record tests that every field of a record is there.
func TestALineHasTheUsageAndTheRecordOrElseTheClassAndTrace(t *testing.T) {
	logged := func(record *batonv1.Record) string {
		var line bytes.Buffer
		usage := &batonv1.Usage{PromptTokens: 3, CompletionTokens: 2, CachedTokens: 1, ReasoningTokens: 1}
		summary := &batonv1.RequestSummary{Class: "batch", Usage: usage, Record: record}
		logRequest(slog.New(slog.NewTextHandler(&line, nil)), time.Now(), summary, "abc")
		return line.String()
	}
	testkit.WantText(t, logged(nil), " class=batch", " trace_id=abc")
	line := logged(&batonv1.Record{Route: "split"})
	testkit.WantText(t, line, " route=split")
	fields := new(batonv1.Usage).ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		testkit.WantText(t, line, " "+string(fields.Get(i).Name())+"=")
	}
}
