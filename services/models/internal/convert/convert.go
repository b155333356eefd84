// Package convert writes a Llama or Qwen2 model in safetensors as a GGUF file.
package convert

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/baton/baton/services/models/gguf"
	"github.com/baton/baton/services/term/progress"
)

// Version changes with the converter's output, so that cached files are rebuilt.
const Version = 1

var weightsPattern = regexp.MustCompile(`^model(-\d+-of-\d+)?\.safetensors$`)

// Inputs picks the files that a conversion reads.
func Inputs(files []string) (settings, weights []string) {
	for _, file := range files {
		switch file {
		case "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
			settings = append(settings, file)
		default:
			if weightsPattern.MatchString(file) {
				weights = append(weights, file)
			}
		}
	}
	if slices.Contains(weights, "model.safetensors") {
		weights = []string{"model.safetensors"}
	}
	return settings, weights
}

func unsupported(what string) error {
	return fmt.Errorf("cannot convert %s: Baton converts Llama and Qwen2 models with byte-level BPE to q8_0, f16 or f32; "+
		"use a GGUF repository, or llama.cpp's convert_hf_to_gguf.py", what)
}

// Conversion is a model whose settings have been accepted.
type Conversion struct {
	config config
	matrix gguf.Type
	out    gguf.Writer
}

// Prepare reads the settings in dir, and refuses what it cannot convert faithfully.
func Prepare(dir, quant string) (*Conversion, error) {
	formats := map[string]struct {
		matrix   gguf.Type
		fileType int
	}{"f32": {gguf.F32, 0}, "f16": {gguf.F16, 1}, "q8_0": {gguf.Q8, 7}}
	format, ok := formats[quant]
	if !ok {
		return nil, unsupported(fmt.Sprintf("to %q", quant))
	}
	c := &Conversion{matrix: format.matrix}
	var err error
	c.config, err = readConfig(dir)
	if err != nil {
		return nil, err
	}
	if err := c.config.describe(&c.out); err != nil {
		return nil, err
	}
	c.out.Uint("general.file_type", format.fileType)
	c.out.Uint("general.quantization_version", 2)
	return c, describeTokenizer(dir, c.config, &c.out)
}

// Run converts the weights files into out.
func (c *Conversion) Run(ctx context.Context, weights []string, out io.Writer, display progress.Display) error {
	stored := map[string]storedTensor{}
	for _, path := range weights {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		if err := readSafetensors(file, stored); err != nil {
			return fmt.Errorf("%s is not a usable safetensors file: %w", path, err)
		}
	}
	if err := c.addTensors(ctx, stored); err != nil {
		return err
	}
	task := display.Start("Converting to GGUF", 0, c.out.Size())
	defer task.End()
	return c.out.Encode(io.MultiWriter(out, task))
}

var byteOrderMark = []byte("\xef\xbb\xbf")

func readJSON[T any](dir, name string) (value T, err error) {
	content, err := os.ReadFile(filepath.Join(dir, name))
	if err != nil {
		return value, err
	}
	if err := json.Unmarshal(bytes.TrimPrefix(content, byteOrderMark), &value); err != nil {
		return value, fmt.Errorf("read %s: %w", name, err)
	}
	return value, nil
}

func readOptionalJSON[T any](dir, name string) (T, error) {
	value, err := readJSON[T](dir, name)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return value, err
}
