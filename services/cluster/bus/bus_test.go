package bus

import (
	"errors"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func startBroker(t *testing.T, address string) *Broker {
	broker := testkit.Must(StartBroker(address, nil))
	t.Cleanup(broker.Close)
	return broker
}

func connect(t *testing.T, url string) *Bus {
	b := testkit.Must(Connect(url, t.Name(), nil, slog.New(slog.DiscardHandler)))
	t.Cleanup(b.Close)
	return b
}

// fakePrefillWorker passes on the jobs that it accepts. A cancellation appears as a job that has only an id.
type fakePrefillWorker chan *batonv1.PrefillJob

func (jobs fakePrefillWorker) Take(job *batonv1.PrefillJob) (*batonv1.Lease, error) {
	if job.GetTokenCount() == 1 {
		return nil, errors.New("too short for me")
	}
	jobs <- job
	return &batonv1.Lease{Job: job.GetId()}, nil
}

func (jobs fakePrefillWorker) Cancel(id *batonv1.JobID) { jobs <- &batonv1.PrefillJob{Id: id} }

func TestJobsOfAnySizePassADefaultBroker(t *testing.T) {
	b := connect(t, startBroker(t, "127.0.0.1:0").URL())
	jobs := make(fakePrefillWorker, 1)
	testkit.Check(t, b.ServeJobs("here", jobs))
	id := &batonv1.JobID{RequestId: "r", Incarnation: "here"}
	// A large token id takes three bytes, so the broker's limit of 1 MiB is crossed somewhere among these lengths.
	const limit = (1<<20 - auth.SealBytes) / 3
	for length := limit - 16; length <= limit+1; length++ {
		testkit.Must(b.Dispatch(t.Context(), &batonv1.PrefillJob{Id: id, Tokens: slices.Repeat([]int32{150_000}, length)}))
		job := testkit.Receive(t, "the job", jobs)
		carried := len(job.GetTokens())
		mustFit := length == limit-16
		cannotFit := length > limit
		if int(job.GetTokenCount()) != length || mustFit && carried != length || cannotFit && carried > 0 {
			t.Errorf("a job of %d tokens announced %d and carried %d", length, job.GetTokenCount(), carried)
		}
	}
	b.Cancel(id)
	if job := testkit.Receive(t, "the cancellation", jobs); job.GetId().GetRequestId() != "r" {
		t.Errorf("got %v", job)
	}
	_, err := b.Dispatch(t.Context(), &batonv1.PrefillJob{Id: id, Tokens: []int32{1}})
	testkit.WantError(t, err, "too short for me")
	_, err = b.Dispatch(t.Context(), &batonv1.PrefillJob{Id: &batonv1.JobID{Incarnation: "gone"}, Tokens: []int32{1, 2}})
	testkit.WantError(t, err, "no responders")
}

func TestPresenceFindsABrokerThatComesLateOrRestarts(t *testing.T) {
	first := startBroker(t, "127.0.0.1:0")
	url := first.URL()
	address := strings.TrimPrefix(url, "nats://")
	_, err := StartBroker(address, nil)
	testkit.WantError(t, err, "--nats-listen")
	first.Close()

	worker, gateway := connect(t, url), connect(t, url)
	seen := make(chan *batonv1.Presence, 16)
	testkit.Check(t, worker.OnRollCall("here", func() { worker.Announce(&batonv1.Presence{}) }, func() {}))
	testkit.Check(t, gateway.WatchPresence(func(p *batonv1.Presence) { seen <- p }))
	for range 2 {
		testkit.Eventually(t, "both are cut off", func() bool { return !worker.Connected() && !gateway.Connected() })
		for len(seen) > 0 {
			<-seen
		}
		broker := startBroker(t, address)
		testkit.Receive(t, "the worker's presence", seen)
		broker.Close()
	}
}
