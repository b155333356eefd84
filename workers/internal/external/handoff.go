package external

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/workers/internal/external/engineclient"
)

// prefillGrace is how long a prefill server may take to end its request after the choice has ended.
const prefillGrace = 5 * time.Second

// handOffError is a failure that another prefill worker, or a local prefill, may get around.
type handOffError struct {
	reason string
	// byOwnServer is set if this worker's server reported the failure, and not the prefill worker.
	byOwnServer bool
}

func (e handOffError) Error() string { return e.reason }

var errNoTicket = handOffError{reason: "its server gave no usable ticket; start that with --kv-transfer-config and NixlConnector"}

// prefillFailure turns an error from the prefill worker into a handOffError, unless the request itself is at fault.
func prefillFailure(err error) error {
	if status.Code(err) == codes.InvalidArgument {
		return err
	}
	return handOffError{reason: status.Convert(err).Message()}
}

// runHandOff pulls a lease's ticket, and runs the choice on it. Until the first token, a failure on either side aborts the other side.
func runHandOff(c *choice, lease *batonv1.Lease) error {
	w := c.request.worker
	conn, release, err := w.config.Peers.Get(rpc.Peer{Address: lease.GetAddress(), Incarnation: lease.GetJob().GetIncarnation()})
	if err != nil {
		return prefillFailure(err)
	}
	defer release()

	// The pull ends with the choice only until the first token. After that, the prefill server is left to finish.
	pulling, endPull := context.WithCancel(context.WithoutCancel(c.ctx))
	defer endPull()
	detachPull := context.AfterFunc(c.ctx, endPull)
	defer detachPull()
	request := &batonv1.PullRequest{
		Job:         lease.GetJob(),
		Fingerprint: w.server.Fingerprint,
		Tokens:      c.prompt.Prompt,
		Sampling:    c.prompt.Sampling,
	}
	pull, err := batonv1.NewKVServiceClient(conn).Pull(pulling, request)
	if err != nil {
		return prefillFailure(err)
	}
	response, err := pull.Recv()
	if err != nil {
		return prefillFailure(err)
	}
	if len(response.GetTicket().GetData()) == 0 {
		return errNoTicket
	}

	generating, abort := context.WithCancelCause(c.ctx)
	defer abort(nil)
	var watching sync.WaitGroup
	watching.Go(func() {
		_, err := pull.Recv()
		if !errors.Is(err, io.EOF) && !c.hasOutput.Load() {
			abort(prefillFailure(cmp.Or(err, errors.New("it sent a second ticket"))))
		}
	})
	err = c.generate(generating, response.GetTicket(), func() { detachPull() })
	if !c.hasOutput.Load() {
		endPull()
	}
	grace := time.AfterFunc(prefillGrace, endPull)
	defer grace.Stop()
	watching.Wait()

	// Neither server tells a failed KV transfer apart from its other errors.
	answered, ok := errors.AsType[*engineclient.Error](err)
	if ok && answered.Code == codes.Internal && answered.Status != 0 && !c.hasOutput.Load() {
		return handOffError{reason: fmt.Sprintf("its KV did not arrive: %v", err), byOwnServer: true}
	}
	return err
}
