package relay

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/baton/baton/gateway/internal/api"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/rpc"
)

const (
	// prefillInterval is the least time from one prefill of a live chat to the next, since each tokenizes the whole chat.
	prefillInterval = 100 * time.Millisecond
	// liveChatLimit is the longest time from a live chat's start to its commit.
	liveChatLimit = 10 * time.Minute
)

// LiveChats serves the chats whose last message is still being typed or spoken.
type LiveChats struct{ Relay *Relay }

// Serve serves one chat. receive returns the client's next update. From its start the chat counts as one request of its key,
// and from its commit it is served and timed as any other.
func (l LiveChats) Serve(ctx context.Context, receive func() (*batonv1.ChatUpdate, error), emit api.Emit) error {
	caller := api.CallerOf(ctx)
	// A session keeps the prefills and the request on the same workers.
	caller.Session = cmp.Or(caller.Session, api.NewID())
	defer caller.Permit.Leave()
	chat, err := l.awaitCommit(caller.Attach(ctx), receive)
	if err != nil {
		return err
	}
	caller.Arrived = time.Now()
	return l.Relay.Stream(caller.Attach(ctx), api.FromChat(chat), emit)
}

// awaitCommit prefills the chat as it changes, and returns it once the client has committed it and no prefill is running.
func (l LiveChats) awaitCommit(ctx context.Context, receive func() (*batonv1.ChatUpdate, error)) (*batonv1.ChatRequest, error) {
	first, err := receive()
	if err != nil {
		return nil, err
	}
	if first.GetStart() == nil {
		return nil, api.Invalid("start", "must be the stream's first message")
	}
	request := api.FromChat(first.GetStart())
	_, unknownModel := l.Relay.resolve(request.Model)
	if err := cmp.Or(request.Validate(), unknownModel); err != nil {
		return nil, err
	}

	chat := newLiveChat(first.GetStart())
	var prefilling sync.WaitGroup
	defer prefilling.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	prefilling.Go(func() { chat.prefillChanges(ctx, &aheadPrefill{relay: l.Relay, unasked: true}) })
	for {
		update, err := receive()
		switch {
		case err != nil:
			return nil, err
		case update.GetCommit() != nil:
			return chat.snapshot(), nil
		case time.Since(api.CallerOf(ctx).Arrived) > liveChatLimit:
			return nil, &api.Error{Code: codes.DeadlineExceeded, Message: fmt.Sprintf("no commit came within %s; start a new stream", liveChatLimit)}
		}
		size, err := chat.apply(update)
		if err != nil {
			return nil, err
		}
		api.CallerOf(ctx).Permit.SetBody(size)
	}
}

// liveChat is a chat whose last message changes. It is safe for concurrent use.
type liveChat struct {
	// start never changes, and content takes the place of its last message's.
	start *batonv1.ChatRequest
	// otherBytes is the size of the chat without that content.
	otherBytes int
	// changed has an element while the latest content has not been prefilled.
	changed chan struct{}

	mu      sync.Mutex
	content []byte
}

func newLiveChat(start *batonv1.ChatRequest) *liveChat {
	content := []byte(lastMessage(start).GetContent())
	c := &liveChat{start: start, content: content, otherBytes: proto.Size(start) - len(content), changed: make(chan struct{}, 1)}
	c.changed <- struct{}{}
	return c
}

func lastMessage(chat *batonv1.ChatRequest) *batonv1.ChatMessage {
	return chat.GetMessages()[len(chat.GetMessages())-1]
}

// apply returns the size of the changed chat in bytes.
func (c *liveChat) apply(update *batonv1.ChatUpdate) (size int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := c.content
	switch kind := update.GetKind().(type) {
	case *batonv1.ChatUpdate_Append:
		c.content = append(c.content, kind.Append...)
	case *batonv1.ChatUpdate_Revise:
		c.content = []byte(kind.Revise)
	default:
		return 0, &api.Error{Code: codes.InvalidArgument, Message: "after its start, a stream takes only append, revise and commit"}
	}
	size = c.otherBytes + len(c.content)
	if size > rpc.MaxMessageBytes {
		return 0, api.Invalid("messages", fmt.Sprintf("have grown to over %d MiB", rpc.MaxMessageBytes>>20))
	}
	if bytes.Equal(before, c.content) {
		return size, nil
	}
	select {
	case c.changed <- struct{}{}:
	default:
	}
	return size, nil
}

// snapshot returns a copy of the chat as it is now.
func (c *liveChat) snapshot() *batonv1.ChatRequest {
	chat := proto.CloneOf(c.start)
	c.mu.Lock()
	defer c.mu.Unlock()
	lastMessage(chat).Content = string(c.content)
	return chat
}

// prefillChanges prefills the chat after each change, until ctx is done. Changes that come during one prefill share the next.
func (c *liveChat) prefillChanges(ctx context.Context, prefills *aheadPrefill) {
	for {
		select {
		case <-c.changed:
		case <-ctx.Done():
			return
		}
		started := time.Now()
		// A prefill that was dropped has been counted, and a fault of the chat's own is reported at the commit.
		_, _ = prefills.run(ctx, api.FromChat(c.snapshot()))
		if !sleep(ctx, prefillInterval-time.Since(started)) {
			return
		}
	}
}
