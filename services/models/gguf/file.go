// Package gguf works with GGUF, llama.cpp's model format. File validates and fingerprints an existing model,
// and Writer builds a new one.
package gguf

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	parser "github.com/gpustack/gguf-parser-go"
	"golang.org/x/sync/errgroup"

	"github.com/baton/baton/services/host/cache"
)

// File is the parsed metadata of a model, which may be split into several shards.
type File struct {
	*parser.GGUFFile
	// Shards are the paths of the model's files, in order.
	Shards  []string
	extents []extent
}

// extent locates one tensor's data in a shard.
type extent struct {
	tensor       parser.GGUFTensorInfo
	shard        string
	offset, size int64
}

// Shards returns the paths of all shards of the model that path belongs to, in order.
func Shards(path string) []string {
	if shards := parser.CompleteShardGGUFFilename(path); len(shards) > 0 {
		return shards
	}
	return []string{path}
}

// Open reads a model's metadata and checks that its files hold every tensor.
func Open(path string) (*File, error) {
	file, err := open(path)
	switch {
	case err == nil:
		return file, nil
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("cannot read the model: %w", err)
	default:
		return nil, fmt.Errorf("%s is cut short, damaged or not a GGUF model (%w); download or convert it again", path, err)
	}
}

func open(path string) (file *File, err error) {
	// The parser's accessors panic on a value of the wrong type.
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("bad metadata: %v", cause)
		}
	}()
	// The path is made absolute because the parser would expand a leading "~".
	path, err = filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	file = &File{Shards: Shards(path)}
	file.GGUFFile, err = parser.ParseGGUFFile(file.Shards[0], parser.UseMMap())
	if err != nil {
		return nil, err
	}
	if len(file.TensorInfos) == 0 {
		return nil, errors.New("it holds no tensors")
	}
	if kind := file.Architecture().Type; kind != "model" {
		return nil, fmt.Errorf("it holds a %s, not a language model", kind)
	}
	// The parser lists the tensors of all shards together. Offsets restart from 0 in each shard.
	shard := -1
	for _, tensor := range file.TensorInfos {
		if tensor.Offset == 0 || shard < 0 {
			shard = file.nextShardWithData(shard)
		}
		if shard == len(file.Shards) {
			return nil, errors.New("its tensors overlap")
		}
		dataBytes := uint64(file.SplitModelSizes[shard])
		if tensor.Offset > dataBytes || tensor.Bytes() > dataBytes-tensor.Offset {
			return nil, fmt.Errorf("%s is cut short", filepath.Base(file.Shards[shard]))
		}
		start := file.SplitTensorDataStartOffsets[shard] + int64(tensor.Offset)
		file.extents = append(file.extents, extent{tensor, file.Shards[shard], start, int64(tensor.Bytes())})
	}
	return file, nil
}

// nextShardWithData returns the index of the next shard that holds tensor data. A shard may hold only metadata.
func (f *File) nextShardWithData(shard int) int {
	shard++
	for shard < len(f.Shards) && int64(f.SplitSizes[shard]) <= f.SplitTensorDataStartOffsets[shard] {
		shard++
	}
	return shard
}

// HasRandomWeights reports whether Baton wrote the model with weights that were never trained.
func (f *File) HasRandomWeights() bool {
	_, marked := f.Header.MetadataKV.Get(randomWeightsKey)
	return marked
}

// Identity holds digests of everything in a model that affects its KV cache. Workers compare them before they
// exchange KV. File names, sharding, descriptions and the chat template are left out.
type Identity struct {
	Weights, Tokenizer, RoPE string
}

// Identity computes the model's digests. Hashing the tensors reads the whole model, so that result is cached in cacheDir.
func (f *File) Identity(ctx context.Context, cacheDir string) (Identity, error) {
	tensors, err := f.cachedTensorDigest(ctx, cacheDir)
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
	const digestBytes = 16
	return Identity{
		Weights:   hex.EncodeToString(weights.Sum(nil)[:digestBytes]),
		Tokenizer: hex.EncodeToString(tokenizer.Sum(nil)[:digestBytes]),
		RoPE:      hex.EncodeToString(rope.Sum(nil)[:digestBytes]),
	}, nil
}

func (f *File) cachedTensorDigest(ctx context.Context, cacheDir string) ([]byte, error) {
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
		// If the cache is read-only, the digest is computed again next time.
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

func digestValue(digest io.Writer, kv parser.GGUFMetadataKV) {
	value := kv.Value
	if kv.ValueType == parser.GGUFMetadataValueTypeArray {
		value = kv.ValueArray().Array
	}
	_, _ = fmt.Fprintf(digest, "%q=%#v\n", kv.Key, value)
}
