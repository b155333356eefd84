package inprocess

import (
	"context"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine/llamacpp"
)

func TestACanaryIsUnchangedAfterACrowdThatLeavesAtRandom(t *testing.T) {
	for _, kind := range testkit.Kinds() {
		t.Run(string(kind), func(t *testing.T) {
			p := newPair(t, llamacpp.Config{Model: testkit.Tiny{Kind: kind}.Write(t), Context: 1024, Slots: 4, Batch: 128})
			canary := greedy(seeded(200), answerTokens)
			before := p.generate(canary)
			var crowd sync.WaitGroup
			for client := range uint64(8) {
				crowd.Go(func() {
					random := rand.New(rand.NewPCG(client, 0))
					for i := range 12 {
						ctx, leave := context.WithCancel(t.Context())
						if i%3 > 0 {
							time.AfterFunc(time.Duration(random.IntN(40_000))*time.Microsecond, leave)
						}
						got, err := p.Generate(ctx, greedy(seeded(2+random.IntN(500)), 1+random.IntN(30)))
						leave()
						if err == nil {
							wantSplit(t, got)
						} else if i%3 == 0 || status.Code(err) != codes.Canceled {
							t.Error(err)
						}
					}
				})
			}
			crowd.Wait()
			p.awaitIdle(p.prefill, p.decode)
			wantSameAnswer(t, p.generate(canary), before)
		})
	}
}
