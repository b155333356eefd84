package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/baton/baton/kvtransfer"
	"github.com/baton/baton/kvtransfer/store"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/cluster/auth"
	"github.com/baton/baton/services/cluster/rpc"
)

// These are the number and the size of the blocks, which are as large as an 8B model's.
const transferBlocks, transferBlockBytes = 32, 8 << 20

// mover moves all the blocks once.
type mover func(context.Context) error

// transferTrial compares the speed of a KV pull with that of a bare socket that carries the same blocks.
func transferTrial(ctx context.Context, e *env) error {
	const rounds = 15
	blocks := make([][]byte, transferBlocks)
	for i := range blocks {
		blocks[i] = make([]byte, transferBlockBytes)
		_, _ = rand.Read(blocks[i])
	}
	members, err := auth.Open(auth.Config{Secret: auth.NewSecret()})
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	var serving errgroup.Group
	defer func() { _ = serving.Wait() }()
	defer stop()

	names := []string{"TCP into one buffer", "TCP, keeping the blocks", "KV pull", "TLS, keeping the blocks", "KV pull over TLS"}
	var movers [5]mover
	var errs [5]error
	movers[0], errs[0] = bareSocket(ctx, &serving, nil, blocks, false)
	movers[1], errs[1] = bareSocket(ctx, &serving, nil, blocks, true)
	movers[2], errs[2] = kvPull(ctx, &serving, nil, blocks)
	movers[3], errs[3] = bareSocket(ctx, &serving, members, blocks, true)
	movers[4], errs[4] = kvPull(ctx, &serving, members, blocks)
	if err := cmp.Or(errs[:]...); err != nil {
		return err
	}
	var speeds [5][]float64
	for turn := range len(movers) * rounds * e.repeats {
		// Each round begins with another mover.
		i := (turn + turn/len(movers)) % len(movers)
		began := time.Now()
		if err := movers[i](ctx); err != nil {
			return fmt.Errorf("%s: %w", names[i], err)
		}
		speeds[i] = append(speeds[i], transferBlocks*transferBlockBytes/time.Since(began).Seconds()/1e6)
	}
	r := newReport("transfer: %d blocks of %d MiB over loopback, with both ends in this process", transferBlocks, transferBlockBytes>>20)
	for i, name := range names {
		r.rounds(name+" (MB/s)", speeds[i])
	}
	for _, pair := range [][2]int{{2, 0}, {2, 1}, {4, 3}} {
		r.ratios(names[pair[0]]+" ÷ "+names[pair[1]], speeds[pair[0]], speeds[pair[1]], atLeast(0.85))
	}
	return r.print()
}

func listen(ctx context.Context) (net.Listener, error) {
	return new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
}

// bareSocket moves the blocks without framing or a checksum, over TLS if members is set.
// With keep, each block is received into memory of its own, as in a store. Without it, all go into one buffer.
func bareSocket(ctx context.Context, serving *errgroup.Group, members *auth.Cluster, blocks [][]byte, keep bool) (mover, error) {
	listener, err := listen(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { _ = listener.Close() }()
	receiver, err := new(net.Dialer).DialContext(ctx, "tcp", listener.Addr().String())
	if err != nil {
		return nil, err
	}
	socket := receiver
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	sender, err := listener.Accept()
	if err != nil {
		return nil, err
	}
	if members != nil {
		sender = tls.Server(sender, members.TLS())
		receiver = tls.Client(receiver, members.TLS())
	}
	serving.Go(func() (err error) {
		defer func() { _ = sender.Close() }()
		for err == nil {
			_, err = sender.Read(make([]byte, 1))
			for i := 0; i < len(blocks) && err == nil; i++ {
				_, err = sender.Write(blocks[i])
			}
		}
		return err
	})
	room := make([]byte, transferBlockBytes)
	return func(context.Context) error {
		_, err := receiver.Write([]byte{0})
		kept := make([][]byte, len(blocks))
		for i := 0; i < len(blocks) && err == nil; i++ {
			kept[i] = room
			if keep {
				kept[i] = make([]byte, transferBlockBytes)
			}
			_, err = io.ReadFull(receiver, kept[i])
		}
		return err
	}, nil
}

// kvPull pulls the blocks from one store into a new store, as one worker does from another.
func kvPull(ctx context.Context, serving *errgroup.Group, members *auth.Cluster, blocks [][]byte) (mover, error) {
	const room = 4 * transferBlocks * transferBlockBytes
	model := kvtransfer.Model{Fingerprint: &batonv1.Fingerprint{KvType: "f16"}, BlockBytes: transferBlockBytes}
	tokens := make([]int32, len(blocks)*kvtransfer.BlockTokens)
	extents := kvtransfer.NewChain(model.Fingerprint, "", tokens).Blocks(0, len(tokens))
	cache := store.New(store.Config{Capacity: room})
	refs := cache.NewRefs(nil)
	for i, block := range blocks {
		refs.Put(extents[i], block)
	}
	listener, err := listen(ctx)
	if err != nil {
		return nil, err
	}
	server := rpc.NewServer(members, nil)
	peers := rpc.NewBulkPool(members)
	batonv1.RegisterKVServiceServer(server, &kvtransfer.Sender{Model: model, Cache: cache})
	serving.Go(func() error { return server.Serve(listener) })
	context.AfterFunc(ctx, func() {
		peers.Close()
		server.Stop()
	})
	return func(ctx context.Context) error {
		peer, release, err := peers.Get(rpc.Peer{Address: listener.Addr().String()})
		if err != nil {
			return err
		}
		defer release()
		into := store.New(store.Config{Capacity: room}).NewRefs(nil).NewQueue()
		defer into.Close()
		count, err := kvtransfer.Puller{Model: model}.Fetch(ctx, peer, &batonv1.CacheSource{}, extents, into)
		if err == nil && count != len(blocks) {
			return fmt.Errorf("only %d blocks came", count)
		}
		return err
	}, nil
}
