package attached

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/workers/engine/remote"
)

const (
	// maxHandOffs keeps a prompt that ends prefill servers from ending them all.
	maxHandOffs = 2
	// prefillGrace is how long a prefill server may take to end after the answer has.
	prefillGrace = 5 * time.Second
)

// handOffError is a failure that another prefill worker, or computing here, may get round.
type handOffError struct {
	reason string
	// here is set if this worker's server reported it.
	here bool
}

func (e handOffError) Error() string { return e.reason }

var errNoTicket = handOffError{reason: "its server gave no usable ticket; start that with --kv-transfer-config and NixlConnector"}

// ofPrefill blames the prefill worker, unless it blames the request.
func ofPrefill(err error) error {
	if status.Code(err) == codes.InvalidArgument {
		return err
	}
	return handOffError{reason: status.Convert(err).Message()}
}

// lead gets the first answer its KV. A ticket serves once, so each try has a new job.
func (a *answer) lead(ctx context.Context) error {
	var failure error = handOffError{reason: "no prefill worker took the job"}
	for try, again := 1, a.start.GetAwaitKv(); again; try++ {
		lease, err := a.askForLease(ctx)
		if err != nil {
			return err
		}
		if lease == nil {
			break
		}
		failure = a.handOff(ctx, lease)
		if _, ok := errors.AsType[handOffError](failure); !ok || ctx.Err() != nil {
			return failure
		}
		// The prefill worker failed just as the first token came, so the gateway must resume the answer.
		if a.started.Load() {
			return status.Error(codes.Unavailable, failure.Error())
		}
		released := new(batonv1.Released)
		again = try < maxHandOffs && !errors.Is(failure, errNoTicket)
		if again {
			released.Failure = failure.Error()
		} else {
			a.report.Fallback = failure.Error()
		}
		if err := a.send(&batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Released{Released: released}}); err != nil {
			return err
		}
	}
	if last, _ := errors.AsType[handOffError](failure); a.worker.server.NeedsPeer && last.here {
		return status.Error(codes.Internal, last.reason)
	}
	if a.worker.server.NeedsPeer {
		// The details fail only for the code OK.
		s, _ := status.Newf(codes.Unavailable, "its server cannot prefill, and the hand-off failed: %v", failure).WithDetails(&errdetails.ErrorInfo{Reason: rpc.PrefillUnavailable})
		return s.Err()
	}
	return a.generate(ctx, nil, func() {})
}

func (a *answer) askForLease(ctx context.Context) (*batonv1.Lease, error) {
	if err := a.send(&batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Reserved{Reserved: &batonv1.Reserved{}}}); err != nil {
		return nil, err
	}
	select {
	case lease := <-a.leases:
		return lease, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// handOff runs the answer on a ticket. Until the first token, either side's failure aborts the other.
func (a *answer) handOff(ctx context.Context, lease *batonv1.Lease) error {
	w := a.worker
	conn, release, err := w.config.Peers.Get(rpc.Peer{Address: lease.GetAddress(), Incarnation: lease.GetJob().GetIncarnation()})
	if err != nil {
		return ofPrefill(err)
	}
	pulling, endPull := context.WithCancel(context.WithoutCancel(ctx))
	defer endPull()
	unlink := context.AfterFunc(ctx, endPull)
	defer unlink()
	pull, err := batonv1.NewKVServiceClient(conn).Pull(pulling, &batonv1.PullRequest{
		Job: lease.GetJob(), Fingerprint: w.server.Fingerprint, Tokens: a.asked.Prompt, Sampling: a.asked.Sampling,
	})
	var response *batonv1.PullResponse
	if err == nil {
		response, err = pull.Recv()
	}
	if len(response.GetTicket().GetData()) == 0 {
		release()
		if err != nil {
			return ofPrefill(err)
		}
		return errNoTicket
	}

	generating, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	pulled := make(chan struct{})
	go func() {
		defer close(pulled)
		defer release()
		if _, err := pull.Recv(); !errors.Is(err, io.EOF) && !a.started.Load() {
			abort(ofPrefill(cmp.Or(err, errors.New("it sent a second ticket"))))
		}
	}()
	err = a.generate(generating, response.GetTicket(), func() { unlink() })
	if !a.started.Load() {
		endPull()
	}
	defer time.AfterFunc(prefillGrace, endPull).Stop()
	<-pulled
	// Neither engine tells a failed transfer from its other errors.
	if said, ok := errors.AsType[*remote.Error](err); ok && said.Code == codes.Internal && said.Status != 0 && !a.started.Load() {
		return handOffError{reason: fmt.Sprintf("its KV did not arrive: %v", err), here: true}
	}
	return err
}
