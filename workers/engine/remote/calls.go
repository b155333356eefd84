package remote

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"

	"google.golang.org/grpc/codes"

	"github.com/baton/baton/services/cluster/rpc"
	"github.com/baton/baton/services/openaiclient"
)

const (
	// maxReplyBytes leaves room for JSON to be twice as large as the largest reply that a worker passes on over gRPC.
	maxReplyBytes = 2 * rpc.MaxReplyBytes
	// maxEventBytes is large because some servers repeat the token ids of the whole prompt in an event.
	maxEventBytes = 16 << 20
)

// send makes a call of which only the status matters, such as a health check or an abort. A nil body makes it a GET.
func (s *Server) send(ctx context.Context, route string, body []byte) error {
	_, err := s.client.Fetch(ctx, openaiclient.Call{Route: route, Body: body})
	return s.classify(ctx, route, err)
}

// call makes a call and decodes its reply. A nil body makes it a GET.
func call[Reply any](ctx context.Context, s *Server, route string, body []byte) (Reply, error) {
	reply, err := openaiclient.FetchJSON[Reply](ctx, s.client, openaiclient.Call{Route: route, Body: body, MaxBytes: maxReplyBytes})
	return reply, s.classify(ctx, route, err)
}

// query is call with a timeout, for the routes that do not run the model.
func query[Reply any](ctx context.Context, s *Server, route string, body []byte) (Reply, error) {
	timedOut := &Error{Code: codes.Unavailable, Message: fmt.Sprintf("%s did not answer /%s within %s", s.Engine, route, queryTimeout)}
	ctx, cancel := context.WithTimeoutCause(ctx, queryTimeout, timedOut)
	defer cancel()
	return call[Reply](ctx, s, route, body)
}

// stream posts a body and yields each event of the reply. An error is the last thing that it yields.
// Leaving the loop closes the stream.
func stream[Event any](ctx context.Context, s *Server, route string, body []byte) iter.Seq2[*Event, error] {
	return func(yield func(*Event, error) bool) {
		events, err := s.client.Open(ctx, openaiclient.Call{Route: route, Body: body, MaxBytes: maxEventBytes})
		if err != nil {
			yield(nil, s.classify(ctx, route, err))
			return
		}
		defer events.Close()
		for event, err := range openaiclient.Chunks[Event](events) {
			if !yield(event, s.classify(ctx, route, err)) {
				return
			}
		}
	}
}

// encode marshals one of this package's request bodies. That cannot fail, because their raw JSON parts have been parsed before.
func encode[Body any](body Body) []byte {
	data, _ := json.Marshal(body)
	return data
}
