package gguf

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	parser "github.com/gpustack/gguf-parser-go"
	"golang.org/x/sync/errgroup"

	"github.com/baton/baton/services/host/cache"
)

// Identity holds digests of what decides a model's KV. File names, sharding,
// descriptions and the chat template play no part.
type Identity struct {
	Weights, Tokenizer, RoPE string
}

// Identity digests the model. The tensors' digest is remembered under cacheDir.
func (f *File) Identity(ctx context.Context, cacheDir string) (Identity, error) {
	tensors, err := f.rememberedTensorDigest(ctx, cacheDir)
	if err != nil {
		return Identity{}, fmt.Errorf("digest the weights of %s: %w", f.Shards[0], err)
	}
	weights, tokenizer, rope := sha256.New(), sha256.New(), sha256.New()
	weights.Write(tensors)

	arch := f.Architecture().Architecture
	metadata := slices.SortedFunc(slices.Values(f.Header.MetadataKV), func(a, b parser.GGUFMetadataKV) int {
		return cmp.Compare(a.Key, b.Key)
	})
	for _, kv := range metadata {
		switch {
		case strings.HasPrefix(kv.Key, "tokenizer.ggml."):
			digestValue(tokenizer, kv)
		case strings.HasPrefix(kv.Key, arch+".rope."):
			digestValue(rope, kv)
		case strings.HasPrefix(kv.Key, arch+"."):
			digestValue(weights, kv)
		}
	}
	const kept = 16
	return Identity{
		Weights:   hex.EncodeToString(weights.Sum(nil)[:kept]),
		Tokenizer: hex.EncodeToString(tokenizer.Sum(nil)[:kept]),
		RoPE:      hex.EncodeToString(rope.Sum(nil)[:kept]),
	}, nil
}

func digestValue(digest io.Writer, kv parser.GGUFMetadataKV) {
	value := kv.Value
	if kv.ValueType == parser.GGUFMetadataValueTypeArray {
		value = kv.ValueArray().Array
	}
	_, _ = fmt.Fprintf(digest, "%q=%#v\n", kv.Key, value)
}

func (f *File) rememberedTensorDigest(ctx context.Context, cacheDir string) ([]byte, error) {
	stamp, err := cache.Stamp(f.Shards)
	if err != nil {
		return nil, err
	}
	memo := filepath.Join(cacheDir, "digests-v1", stamp)
	if digest, err := os.ReadFile(memo); err == nil && len(digest) == sha256.Size {
		return digest, nil
	}
	digest, err := f.tensorDigest(ctx)
	if err == nil {
		// A read-only cache costs only time.
		_ = cache.WriteBytes(memo, digest)
	}
	return digest, err
}

func (f *File) tensorDigest(ctx context.Context) ([]byte, error) {
	extents := slices.SortedFunc(slices.Values(f.extents), func(a, b extent) int {
		return cmp.Compare(a.tensor.Name, b.tensor.Name)
	})
	digests := make([][]byte, len(extents))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, e := range extents {
		group.Go(func() (err error) {
			err = ctx.Err()
			if err == nil {
				digests[i], err = e.digest()
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	sum := sha256.Sum256(slices.Concat(digests...))
	return sum[:], nil
}

func (e extent) digest() ([]byte, error) {
	file, err := os.Open(e.shard)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	digest := sha256.New()
	_, _ = fmt.Fprintf(digest, "%q %d %d\n", e.tensor.Name, e.tensor.Type, e.tensor.Dimensions)
	_, err = io.Copy(digest, io.NewSectionReader(file, e.offset, e.size))
	return digest.Sum(nil), err
}
