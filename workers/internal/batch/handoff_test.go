package batch

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine/sim"
	"github.com/baton/baton/workers/internal/kvload"
	"github.com/baton/baton/workers/internal/meter"
	"github.com/baton/baton/workers/internal/notify"
	"github.com/baton/baton/workers/internal/runqueue"
	"github.com/baton/baton/workers/internal/session"
)

// newTestWorker runs a worker on the sim engine, and returns a connection to its DecodeService and KVService.
func newTestWorker(t *testing.T, name string) (*grpc.ClientConn, *session.Leases, *batonv1.Worker) {
	e := meter.New(testkit.Must(sim.Open(sim.Config{TokenBytes: 16, Speed: 1000})))
	info := e.Info()
	signals := runqueue.Signals{Draining: context.Background(), Wake: notify.New(), LoadChanged: func() {}}
	blocks := store.New(store.Config{Capacity: 1 << 20, Changed: signals.Wake.Raise})
	model := kvtransfer.Model{Fingerprint: info.Fingerprint, BlockBytes: info.BlockBytes}
	peers := rpc.NewBulkPool(nil)
	t.Cleanup(peers.Close)
	sender := &kvtransfer.Sender{Model: model, Incarnation: name, Cache: blocks}
	w := New(t.Context(), Config{
		Signals:  signals,
		Capacity: info.Capacity,
		Loader:   &kvload.Loader{Engine: e, Store: blocks, Puller: kvtransfer.Puller{Model: model}, Peers: peers, Wake: signals.Wake.Raise},
		Sender:   sender,
	})
	var running sync.WaitGroup
	running.Go(w.Run)
	t.Cleanup(running.Wait)

	self := &batonv1.Worker{Incarnation: name, Fingerprint: info.Fingerprint}
	leases := session.NewLeases(t.Context(), session.LeaseConfig{Backend: w, Self: self, TimeToLive: time.Hour})
	conn := testkit.Serve(t, func(server *grpc.Server) {
		batonv1.RegisterKVServiceServer(server, leases.Serving(sender))
		batonv1.RegisterDecodeServiceServer(server, &session.DecodeService{Backend: w, ContextTokens: 1000, Draining: signals.Draining})
	})
	self.Address = conn.Target()
	return conn, leases, self
}

// The test plays the gateway. Each case says how it answers the decode worker's Reserved messages, one after the other.
func TestAHandOffEndsInATokenWhateverThePrefillWorkersDo(t *testing.T) {
	const promptTokens = 200
	firstTokens := map[int32]bool{}
	for name, c := range map[string]struct {
		replies, messages string
		onDecode          int32
		fallback          string
	}{
		"a lease":                 {"lease", "reserved", 1, ""},
		"no prefill worker":       {"none", "reserved released", promptTokens, ""},
		"a failure, then a lease": {"expired lease", "reserved failed reserved", 1, ""},
		"a failure, then nobody":  {"expired none", "reserved failed reserved released", promptTokens, ""},
		"two failures":            {"expired expired", "reserved failed reserved released", promptTokens, "has expired"},
	} {
		decoder, _, _ := newTestWorker(t, "decode")
		_, leases, prefiller := newTestWorker(t, "prefill")
		prompt := testkit.Prompt(1, promptTokens)
		id := &batonv1.JobID{Incarnation: "prefill"}
		job := &batonv1.PrefillJob{Id: id, Fingerprint: prefiller.GetFingerprint(), TokenCount: promptTokens - 1, Tokens: prompt[:promptTokens-1]}
		stream := testkit.Must(batonv1.NewDecodeServiceClient(decoder).Decode(t.Context()))
		start := &batonv1.DecodeStart{Prompt: prompt, AwaitKv: true, Parameters: &batonv1.Parameters{Temperature: new(0.0)}}
		testkit.Check(t, stream.Send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Start{Start: start}}))

		replies := strings.Fields(c.replies)
		var messages []string
		message := testkit.Must(stream.Recv())
		for ; message.GetToken() == nil; message = testkit.Must(stream.Recv()) {
			switch {
			case message.GetReleased().GetFailure() != "":
				messages = append(messages, "failed")
			case message.GetReleased() != nil:
				messages = append(messages, "released")
			default:
				messages = append(messages, "reserved")
				source := new(batonv1.KVSource)
				switch replies[0] {
				case "lease":
					source.Lease = testkit.Must(leases.Take(job))
				case "expired":
					source.Lease = &batonv1.Lease{Job: id, Address: prefiller.GetAddress()}
				}
				replies = replies[1:]
				testkit.Check(t, stream.Send(&batonv1.DecodeRequest{Kind: &batonv1.DecodeRequest_Source{Source: source}}))
			}
		}

		report := message.GetToken().GetReport()
		fallbackFits := (report.GetFallback() == "") == (c.fallback == "") && strings.Contains(report.GetFallback(), c.fallback)
		if strings.Join(messages, " ") != c.messages || report.GetPromptTokensComputed() != c.onDecode || !fallbackFits {
			t.Errorf("%s: the worker sent %q, and then the report %v", name, messages, report)
		}
		firstTokens[message.GetToken().GetId()] = true
	}
	if len(firstTokens) != 1 {
		t.Errorf("the first token depends on the hand-off: %v", firstTokens)
	}
}
