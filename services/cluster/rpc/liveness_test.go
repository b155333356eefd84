package rpc

import (
	"context"
	"fmt"
	"net"
	"sync"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// fakeWorker offers one unary and one streaming method, for which gRPC's health service is a handy definition.
type fakeWorker struct {
	grpc_health_v1.UnimplementedHealthServer
}

// Check fails with Unavailable if the request names a service, and uses that name as the message.
func (fakeWorker) Check(_ context.Context, request *grpc_health_v1.HealthCheckRequest) (*grpc_health_v1.HealthCheckResponse, error) {
	if message := request.GetService(); message != "" {
		return nil, status.Error(codes.Unavailable, message)
	}
	return new(grpc_health_v1.HealthCheckResponse), nil
}

// Watch sends one message, and then nothing until the stream ends.
func (fakeWorker) Watch(_ *grpc_health_v1.HealthCheckRequest, stream grpc_health_v1.Health_WatchServer) error {
	if err := stream.Send(new(grpc_health_v1.HealthCheckResponse)); err != nil {
		return err
	}
	<-stream.Context().Done()
	return nil
}

// client calls a fakeWorker through a pool, over a loopback link that can be frozen or cut.
type client struct {
	t      *testing.T
	link   *testkit.Link
	worker grpc_health_v1.HealthClient
}

func newClient(t *testing.T, members *auth.Cluster) client {
	listener := testkit.Must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	server := NewServer(members, nil)
	grpc_health_v1.RegisterHealthServer(server, fakeWorker{})
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) })
	t.Cleanup(serving.Wait)
	t.Cleanup(server.Stop)

	link := testkit.NewLink(t, listener.Addr().String())
	pool := NewPool(members)
	t.Cleanup(pool.Close)
	conn, release, err := pool.Get(Peer{Address: link.Address})
	testkit.Check(t, err)
	t.Cleanup(release)
	return client{t, link, grpc_health_v1.NewHealthClient(conn)}
}

func (c client) call(options ...grpc.CallOption) error {
	_, err := c.worker.Check(c.t.Context(), new(grpc_health_v1.HealthCheckRequest), options...)
	return err
}

// openStream returns a function that waits for the stream's failure.
func (c client) openStream() (awaitFailure func() error) {
	stream := testkit.Must(c.worker.Watch(c.t.Context(), new(grpc_health_v1.HealthCheckRequest)))
	testkit.Must(stream.Recv())
	return func() error {
		_, err := stream.Recv()
		return err
	}
}

func wantSilent(t *testing.T, err error) {
	t.Helper()
	if !FellSilent(fmt.Errorf("wrapped: %w", err)) || status.Code(err) != codes.Unavailable {
		t.Errorf("got %v; want Unavailable through silence", err)
	}
}

func wantNotSilent(t *testing.T, err error) {
	t.Helper()
	if FellSilent(err) || status.Code(err) != codes.Unavailable {
		t.Errorf("got %v; want Unavailable for another cause than silence", err)
	}
}

func TestCallsToAFrozenWorkerFailAsSilent(t *testing.T) {
	t.Parallel()
	for name, secret := range map[string]string{"plaintext": "", "TLS": auth.NewSecret()} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newClient(t, testkit.Must(auth.Open(auth.Config{Secret: secret})))
			promptReader, lateReader := c.openStream(), c.openStream()
			c.link.Set(testkit.Frozen)
			wantSilent(t, c.call())
			err := promptReader()
			wantSilent(t, err)
			testkit.WantText(t, status.Convert(err).Message(), "silent for 3s")

			// Each stream reports what ended its own connection, whatever has become of later connections.
			c.link.Set(testkit.Sound)
			testkit.Check(t, c.call(grpc.WaitForReady(true)))
			laterStream := c.openStream()
			c.link.Set(testkit.Cut)
			wantNotSilent(t, laterStream())
			wantSilent(t, lateReader())
		})
	}
}

func TestAWorkerThatFreezesBeforeTheHandshakeIsSilentUntilItFailsOtherwise(t *testing.T) {
	t.Parallel()
	c := newClient(t, nil)
	c.link.Set(testkit.Frozen)
	// On a busy machine, gRPC's connect timeout can beat the watchdog. The next attempt is then watched in turn.
	testkit.Eventually(t, "a call and a new stream fail as silent", func() bool {
		_, err := c.worker.Watch(t.Context(), new(grpc_health_v1.HealthCheckRequest))
		return FellSilent(err) && FellSilent(c.call())
	})
	c.link.Set(testkit.Cut)
	testkit.Eventually(t, "calls fail for the closed connection", func() bool { return !FellSilent(c.call()) })
	wantNotSilent(t, c.call())
}

func TestAWorkersOwnErrorIsNotSilenceWhateverItsText(t *testing.T) {
	t.Parallel()
	c := newClient(t, nil)
	// A decode worker quotes this text when its prefill worker falls silent.
	_, err := c.worker.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{Service: errSilent.Error()})
	wantNotSilent(t, err)
}
