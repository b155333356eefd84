package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

// streams is a closed-loop load. Its clients compare every response with the response that the same request got without faults.
type streams struct {
	t       *testing.T
	client  batonv1.InferenceServiceClient
	clients int64
	// exact is set if the engine's tokens do not depend on how they are batched. Otherwise a schema dictates the text.
	exact    bool
	requests []*batonv1.GenerateRequest
	want     [][]streamed

	started                                                   atomic.Uint64
	ended, completed, cancelled, migrated, fellBack, borrowed atomic.Int64
}

// The streams belong to so many tenants. A gateway without keys ignores theirs.
const tenants = 3

func tenantKey(tenant int) string { return fmt.Sprint("tenant-", tenant) }

// streamed is one choice as its client got it.
type streamed struct {
	tokens []int32
	text   string
	finish *batonv1.Finish
}

func newStreams(t *testing.T, address string, clients int64, longestPrompt int, exact bool) *streams {
	conn := testkit.Must(grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy()))
	t.Cleanup(func() { _ = conn.Close() })
	s := &streams{t: t, client: batonv1.NewInferenceServiceClient(conn), clients: clients, exact: exact, want: make([][]streamed, 3*clients)}
	random := rand.New(rand.NewPCG(*chaosSeed, 0))
	var asking sync.WaitGroup
	for i := range s.want {
		p := &batonv1.Parameters{
			MaxTokens: new(1 + random.Int32N(120)),
			Seed:      new(random.Int64()),
			N:         new(1 + random.Int32N(5)/2*random.Int32N(2)),
			IgnoreEos: i%2 == 0,
		}
		switch {
		case !exact || i%4 == 1:
			text := fmt.Sprintf(`"stream %d counts%s"`, i, strings.TrimPrefix(fmt.Sprint(random.Perm(3+random.IntN(20))), "["))
			p.MaxTokens = new(int32(200))
			p.IgnoreEos = false
			p.ResponseFormat = &batonv1.ResponseFormat{Type: "json_schema", Schema: `{"const": ` + text + `}`}
		case i%4 == 2:
			p.FrequencyPenalty = new(0.5)
			p.RepetitionPenalty = new(1.2)
			p.Stop = []string{"a b", "  e"}
		}
		request := &batonv1.GenerateRequest{PromptTokenIds: testkit.Prompt(i, 1+random.IntN(longestPrompt)), Parameters: p}
		s.requests = append(s.requests, request)
		asking.Go(func() {
			var err error
			s.want[i], err = s.ask(t.Context(), 0, request)
			if err != nil {
				t.Error(err)
			}
		})
	}
	asking.Wait()
	return s
}

func (s *streams) ask(ctx context.Context, tenant int, request *batonv1.GenerateRequest) ([]streamed, error) {
	ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+tenantKey(tenant))
	ctx, cancel := context.WithTimeout(ctx, testkit.Patience)
	defer cancel()
	choices := make([]streamed, request.GetParameters().GetN())
	stream, err := s.client.GenerateStream(ctx, request)
	for err == nil {
		var event *batonv1.Event
		event, err = stream.Recv()
		if event.GetDelta() != nil {
			a := &choices[event.GetDelta().GetIndex()]
			a.tokens = append(a.tokens, event.GetDelta().GetTokenIds()...)
			a.text += event.GetDelta().GetText()
		} else if finish := event.GetFinish(); finish != nil {
			choices[finish.GetIndex()].finish = finish
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return choices, err
}

// start sets the clients going. stop starts no more streams, and waits for those under way.
func (s *streams) start() (stop func()) {
	var stopped atomic.Bool
	var running sync.WaitGroup
	for range s.clients {
		running.Go(func() {
			for !stopped.Load() && s.t.Context().Err() == nil {
				s.once(s.started.Add(1))
				s.ended.Add(1)
			}
		})
	}
	s.t.Cleanup(running.Wait)
	return func() {
		stopped.Store(true)
		running.Wait()
	}
}

func (s *streams) once(number uint64) {
	random := rand.New(rand.NewPCG(*chaosSeed, number))
	which := random.IntN(len(s.requests))
	request := proto.CloneOf(s.requests[which])
	if random.IntN(4) > 0 {
		request.CacheHints = &batonv1.CacheHints{CacheSalt: fmt.Sprint(number)}
	}
	ctx, cancel := context.WithCancel(s.t.Context())
	defer cancel()
	if random.IntN(6) == 0 {
		// The client cancels at any time from before the prompt is tokenized to well into the response.
		defer time.AfterFunc(time.Duration(random.Int64N(1<<(16+random.IntN(13)))), cancel).Stop()
	}
	got, err := s.ask(ctx, random.IntN(tenants), request)
	if err != nil && ctx.Err() == nil {
		s.t.Errorf("stream %d failed: %v", number, err)
		return
	}
	var last *batonv1.Record
	for i, a := range got {
		if want := s.want[which][i]; !s.agrees(a, want) || err == nil && a.finish == nil {
			s.t.Errorf("stream %d gave\n%+v\nin place of\n%+v", number, a, want)
		}
		if a.finish.GetLast() {
			last = a.finish.GetRecord()
		}
	}
	switch {
	case err != nil:
		s.cancelled.Add(1)
		return
	case last.GetMigrations() > 0:
		s.migrated.Add(1)
	case len(last.GetFallbacks()) > 0:
		s.fellBack.Add(1)
	}
	if len(last.GetBorrowedWorkers()) > 0 {
		s.borrowed.Add(1)
	}
	s.completed.Add(1)
}

// agrees reports whether a finished choice equals want, or a cancelled choice is a prefix of want.
func (s *streams) agrees(got, want streamed) bool {
	// A real model may choose other white space, and other tokens for the same text.
	if !s.exact {
		got = streamed{text: strings.TrimSpace(got.text), finish: got.finish}
		want = streamed{text: strings.TrimSpace(want.text), finish: want.finish}
	}
	if got.finish != nil {
		return got.text == want.text && slices.Equal(got.tokens, want.tokens) && got.finish.GetReason() == want.finish.GetReason()
	}
	return strings.HasPrefix(want.text, got.text) && slices.Equal(got.tokens, want.tokens[:min(len(got.tokens), len(want.tokens))])
}
