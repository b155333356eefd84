// Package demo sends one chat through a gateway, as any gRPC client would, and shows where its time went.
package demo

import (
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"io"
	"math"
	"strings"

	"github.com/dustin/go-humanize"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/term/plaintext"
)

//go:embed story.txt
var story string

const (
	question  = "Summarize this story in three sentences."
	maxTokens = 200
	barWidth  = 44
)

// Run sends prompt, or a question about a story if prompt is empty, and writes the answer as it comes.
func Run(ctx context.Context, address, prompt string, out io.Writer) error {
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	shown := prompt
	if prompt == "" {
		prompt = story + "\n" + question
		shown = fmt.Sprintf("%.66s… [%d words] %s", story, len(strings.Fields(story)), question)
	}
	stream, err := batonv1.NewInferenceServiceClient(conn).ChatStream(ctx, &batonv1.ChatRequest{
		Messages:   []*batonv1.ChatMessage{{Role: "user", Content: prompt}},
		Parameters: &batonv1.Parameters{Temperature: new(0.0), MaxTokens: new(int32(maxTokens))},
	})
	if err == nil {
		_, err = fmt.Fprintf(out, "\n> %s\n\n", plaintext.Printable(shown))
	}
	for err == nil {
		var event *batonv1.Event
		event, err = stream.Recv()
		if err != nil {
			break
		}
		if finish := event.GetFinish(); finish != nil {
			_, err = fmt.Fprintf(out, "\n\n%s", report(finish))
			return err
		}
		_, err = io.WriteString(out, plaintext.Printable(event.GetDelta().GetText()))
	}
	return fmt.Errorf("the request failed: %s", status.Convert(err).Message())
}

// report describes the request's route, and draws the stages of its TTFT as a waterfall.
func report(finish *batonv1.Finish) string {
	record := finish.GetRecord()
	usage := finish.GetUsage()
	var b strings.Builder
	if record.GetSimulated() {
		b.WriteString("Simulated. ")
	}
	fmt.Fprintf(&b, "Route: %s. ", record.GetRoute())
	if record.GetPrefillWorker() != "" {
		fmt.Fprintf(&b, "%s handed %s of KV to ", record.GetPrefillWorker(), humanize.IBytes(uint64(record.GetKvBytes())))
		fmt.Fprintf(&b, "%s, which", record.GetDecodeWorker())
	} else {
		b.WriteString(record.GetDecodeWorker())
	}
	fmt.Fprintf(&b, " computed %d of the %d prompt tokens.\n", record.GetPromptTokensOnDecode(), usage.GetPromptTokens())
	for _, reason := range record.GetFallbacks() {
		fmt.Fprintf(&b, "Fallback: %s\n", reason)
	}

	fmt.Fprintf(&b, "\nTime to first token (TTFT): %.1f ms\n", record.GetTtftMs())
	s := record.GetStagesMs()
	elapsed := 0.0
	column := func(ms float64) int { return int(math.Round(ms / record.GetTtftMs() * barWidth)) }
	for _, stage := range []struct {
		name string
		ms   float64
	}{
		{"admit", s.GetAdmit()}, {"tokenize", s.GetTokenize()}, {"queue", s.GetQueue()},
		{"prefill", s.GetPrefill()}, {"transfer", s.GetTransfer()}, {"first step", s.GetFirstStep()},
	} {
		start := column(elapsed)
		elapsed += stage.ms
		bar := cmp.Or(strings.Repeat("█", column(elapsed)-start), "▏")
		fmt.Fprintf(&b, "  %-10s %8.1f ms  %s%s\n", stage.name, stage.ms, strings.Repeat(" ", start), bar)
	}
	if itl := record.GetItlMs(); itl != nil {
		fmt.Fprintf(&b, "\nGaps between %d tokens (ITL): p50 %.1f ms, p95 %.1f ms, p99 %.1f ms, worst %.1f ms\n",
			usage.GetCompletionTokens(), itl.GetP50(), itl.GetP95(), itl.GetP99(), itl.GetMax())
	}
	return b.String()
}
