// Package models resolves a model spec, the value of --model, to a GGUF file on this machine.
// It downloads, converts or generates the file as needed.
package models

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/baton/baton/services/host/cache"
	"github.com/baton/baton/services/models/gguf"
	"github.com/baton/baton/services/models/internal/convert"
	"github.com/baton/baton/services/models/internal/hub"
	"github.com/baton/baton/services/term/progress"
)

// Default is the model served when none is named. It is small enough to answer promptly on two cores.
const Default = "HuggingFaceTB/SmolLM2-135M-Instruct"

// Model is a validated GGUF file.
type Model struct {
	Name string // the name by which clients ask for the model
	Path string // the first shard, if there are several
}

// Name returns the name by which clients ask for a model, without fetching the model.
func Name(spec string) string {
	if isFile(spec) {
		return stem(spec)
	}
	if strings.HasPrefix(spec, RandomPrefix) {
		return strings.ToLower(spec)
	}
	location, _ := cutQuant(spec)
	if dir, err := filepath.Abs(location); err == nil && isDir(dir) {
		return filepath.Base(dir)
	}
	return location
}

// cutQuant splits "location:quant". A folder whose own name has a colon is not split.
func cutQuant(spec string) (location, quant string) {
	if colon := strings.LastIndex(spec, ":"); colon >= 0 && !isDir(spec) {
		return spec[:colon], spec[colon+1:]
	}
	return spec, ""
}

// source is a local folder or a Hugging Face repository. fetch makes some of its files appear in dir.
type source struct {
	name, dir string
	files     []string
	fetch     func(ctx context.Context, files []string) error
}

// Resolve returns the GGUF file for a spec, which is one of:
//   - the path of a GGUF file;
//   - a folder or a Hugging Face repository, optionally followed by ":" and a quantization or file name;
//   - RandomPrefix and the name of a shape.
func Resolve(ctx context.Context, spec, cacheDir string, display progress.Display) (Model, error) {
	path, err := locate(ctx, spec, cacheDir, display)
	if err != nil {
		return Model{}, err
	}
	file, err := gguf.Open(path)
	if err != nil {
		return Model{}, err
	}
	return Model{Name: Name(spec), Path: file.Shards[0]}, nil
}

// locate returns the path of a model's GGUF file, which it downloads, converts or writes if need be.
func locate(ctx context.Context, spec, cacheDir string, display progress.Display) (path string, err error) {
	shape, isRandom := strings.CutPrefix(spec, RandomPrefix)
	switch {
	case isFile(spec) && strings.HasSuffix(spec, ".safetensors"):
		return "", fmt.Errorf("%s is only the weights; pass its folder, which holds config.json and tokenizer.json", spec)
	case isFile(spec):
		return spec, nil
	case isRandom:
		path, err = writeRandom(ctx, shape, cacheDir, display)
	default:
		from, quant, openErr := openSource(ctx, spec, display)
		if openErr != nil {
			return "", openErr
		}
		path, err = from.materialize(ctx, quant, cacheDir, display)
	}
	if err != nil {
		return "", fmt.Errorf("model %s: %w", spec, err)
	}
	return path, nil
}

func openSource(ctx context.Context, spec string, display progress.Display) (from source, quant string, err error) {
	location, quant := cutQuant(spec)
	if isDir(location) {
		from.dir, err = filepath.Abs(location)
		if err != nil {
			return source{}, "", err
		}
		from.name = Name(spec)
		from.fetch = func(context.Context, []string) error { return nil }
		from.files, err = hub.ListFolder(from.dir)
		if err != nil {
			return source{}, "", fmt.Errorf("list %s: %w", location, err)
		}
		return from, quant, nil
	}
	if !hub.IsRepo(location) || isGGUF(location) {
		return source{}, "", fmt.Errorf("model %q is no file or folder here, and no Hugging Face repository of the form owner/name[:quant]", spec)
	}
	repo, err := hub.Open(ctx, location, display)
	if err != nil {
		return source{}, "", err
	}
	return source{name: location, dir: repo.Dir(), files: repo.Files(), fetch: repo.Fetch}, quant, nil
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && !info.IsDir()
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// materialize returns the path of the source's own GGUF file if it has one, and otherwise converts its safetensors.
func (s source) materialize(ctx context.Context, quant, cacheDir string, display progress.Display) (string, error) {
	shards, err := chooseGGUF(s.files, quant)
	if err == nil {
		return filepath.Join(s.dir, shards[0]), s.fetch(ctx, shards)
	}
	settings, weights := convert.Inputs(s.files)
	if len(weights) == 0 {
		return "", err
	}
	// The settings come first, so that an unsupported model is refused before its weights are fetched.
	if err := s.fetch(ctx, settings); err != nil {
		return "", err
	}
	quant = strings.ToLower(cmp.Or(quant, "q8_0"))
	conversion, err := convert.Prepare(s.dir, quant)
	if err != nil {
		return "", err
	}
	if err := s.fetch(ctx, weights); err != nil {
		return "", err
	}
	var inputs []string
	for _, name := range append(settings, weights...) {
		inputs = append(inputs, filepath.Join(s.dir, name))
	}
	stamp, err := cache.Stamp(inputs)
	if err != nil {
		return "", err
	}
	path := filepath.Join(cacheDir, fmt.Sprintf("models-v%d", convert.Version), stamp, filepath.Base(s.name)+"-"+quant+".gguf")
	return path, writeOnce(ctx, path, display, func(out io.Writer) error { return conversion.Run(ctx, inputs[len(settings):], out, display) })
}

// writeOnce writes a GGUF file into the cache, unless this or another process has done so.
func writeOnce(ctx context.Context, path string, display progress.Display, write func(io.Writer) error) error {
	usable := func() bool {
		_, err := gguf.Open(path)
		return err == nil
	}
	if usable() {
		return nil
	}
	unlock, err := cache.Lock(ctx, path+".lock", func() {
		display.Say("Waiting for another process that is writing the model")
	})
	if err != nil {
		return err
	}
	defer unlock()
	if usable() {
		return nil
	}
	abandoned, _ := filepath.Glob(path + ".partial-*")
	for _, partial := range abandoned {
		_ = os.Remove(partial)
	}
	return cache.Write(path, write)
}
