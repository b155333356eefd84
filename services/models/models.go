// Package models turns what a user calls a model into a GGUF file on this
// machine, downloading and converting as needed.
package models

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/baton/baton/services/cache"
	"github.com/baton/baton/services/gguf"
	"github.com/baton/baton/services/models/internal/convert"
	"github.com/baton/baton/services/models/internal/hub"
	"github.com/baton/baton/services/progress"
)

// Default is small enough to answer promptly on two cores.
const Default = "HuggingFaceTB/SmolLM2-135M-Instruct"

// Model is a checked GGUF file.
type Model struct {
	Name string // what clients call it
	Path string // the first shard, if there are several
}

// Name returns what clients call a model, without fetching it.
func Name(spec string) string {
	if info, err := os.Stat(spec); err == nil && !info.IsDir() {
		return stem(spec)
	}
	place, _ := cutQuant(spec)
	if dir, err := filepath.Abs(place); err == nil && isDir(dir) {
		return filepath.Base(dir)
	}
	return place
}

func cutQuant(spec string) (place, quant string) {
	if colon := strings.LastIndex(spec, ":"); colon >= 0 && !isDir(spec) {
		return spec[:colon], spec[colon+1:]
	}
	return spec, ""
}

// source is a folder or a repository.
type source struct {
	name, dir string
	files     []string
	fetch     func(ctx context.Context, files []string) error
}

// Resolve takes a GGUF file, or a folder or Hugging Face repository with an optional ":quant".
func Resolve(ctx context.Context, spec, cacheDir string, display progress.Display) (Model, error) {
	model := Model{Name: Name(spec), Path: spec}
	if info, err := os.Stat(spec); err != nil || info.IsDir() {
		from, quant, err := openSource(ctx, spec, display)
		if err != nil {
			return Model{}, err
		}
		if model.Path, err = from.materialize(ctx, quant, cacheDir, display); err != nil {
			return Model{}, fmt.Errorf("model %s: %w", spec, err)
		}
	} else if strings.HasSuffix(spec, ".safetensors") {
		return Model{}, fmt.Errorf("%s is only the weights; pass its folder, which holds config.json and tokenizer.json", spec)
	}
	file, err := gguf.Open(model.Path)
	if err != nil {
		return Model{}, err
	}
	model.Path = file.Shards[0]
	return model, nil
}

func openSource(ctx context.Context, spec string, display progress.Display) (from source, quant string, err error) {
	place, quant := cutQuant(spec)
	if isDir(place) {
		if from.dir, err = filepath.Abs(place); err != nil {
			return source{}, "", err
		}
		from.name = Name(spec)
		from.fetch = func(context.Context, []string) error { return nil }
		if from.files, err = hub.ListFolder(from.dir); err != nil {
			return source{}, "", fmt.Errorf("list %s: %w", place, err)
		}
		return from, quant, nil
	}
	if !hub.IsRepo(place) || isGGUF(place) {
		return source{}, "", fmt.Errorf("model %q is no file or folder here, and no Hugging Face repository of the form owner/name[:quant]", spec)
	}
	repo, err := hub.Open(ctx, place, display)
	if err != nil {
		return source{}, "", err
	}
	return source{name: place, dir: repo.Dir(), files: repo.Files(), fetch: repo.Fetch}, quant, nil
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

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
	return path, convertOnce(ctx, conversion, inputs[len(settings):], path, display)
}

func convertOnce(ctx context.Context, conversion *convert.Conversion, weights []string, path string, display progress.Display) error {
	usable := func() bool {
		_, err := gguf.Open(path)
		return err == nil
	}
	if usable() {
		return nil
	}
	unlock, err := cache.Lock(ctx, path+".lock", func() {
		display.Say("Waiting for another process that is converting the model")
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
	return cache.Write(path, func(out io.Writer) error { return conversion.Run(ctx, weights, out, display) })
}
