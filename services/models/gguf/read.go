// Package gguf checks, identifies and writes GGUF model files.
package gguf

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	parser "github.com/gpustack/gguf-parser-go"
)

// File is the metadata of a model, with all its shards.
type File struct {
	*parser.GGUFFile
	Shards  []string
	extents []extent
}

// extent is where a tensor's data lies.
type extent struct {
	tensor       parser.GGUFTensorInfo
	shard        string
	offset, size int64
}

// Shards returns the files of the model that path is a part of, first shard first.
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
	// The parser would expand a leading "~".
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
	shard := -1
	for _, tensor := range file.TensorInfos {
		if tensor.Offset == 0 || shard < 0 {
			shard = file.nextShardWithData(shard)
		}
		if shard == len(file.Shards) {
			return nil, errors.New("its tensors overlap")
		}
		held := uint64(file.SplitModelSizes[shard])
		if tensor.Offset > held || tensor.Bytes() > held-tensor.Offset {
			return nil, fmt.Errorf("%s is cut short", filepath.Base(file.Shards[shard]))
		}
		start := file.SplitTensorDataStartOffsets[shard] + int64(tensor.Offset)
		file.extents = append(file.extents, extent{tensor, file.Shards[shard], start, int64(tensor.Bytes())})
	}
	return file, nil
}

// HasRandomWeights reports whether Baton wrote the model with weights that were never trained.
func (f *File) HasRandomWeights() bool {
	_, marked := f.Header.MetadataKV.Get(randomWeightsKey)
	return marked
}

// nextShardWithData skips shards of metadata alone.
func (f *File) nextShardWithData(shard int) int {
	shard++
	for shard < len(f.Shards) && int64(f.SplitSizes[shard]) <= f.SplitTensorDataStartOffsets[shard] {
		shard++
	}
	return shard
}
