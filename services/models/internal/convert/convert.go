// Package convert converts a Llama or Qwen2 model from Hugging Face's safetensors format to GGUF.
package convert

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/baton/baton/services/models/gguf"
	"github.com/baton/baton/services/term/progress"
)

// Version is part of the path of cached conversions. Raise it when the converter's output changes, so that they are rebuilt.
const Version = 1

var weightsPattern = regexp.MustCompile(`^model(-\d+-of-\d+)?\.safetensors$`)

// Inputs picks the files that a conversion reads from a repository's files: the small settings files, and the weights.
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

// Conversion is a model whose settings Prepare has accepted, and whose weights are yet to be converted.
type Conversion struct {
	config     config
	matrixType gguf.Type
	out        gguf.Writer
}

// Prepare reads the settings files in dir, and refuses a model that cannot be converted faithfully. It needs no weights.
func Prepare(dir, quant string) (*Conversion, error) {
	formats := map[string]struct {
		matrixType gguf.Type
		fileType   int
	}{"f32": {gguf.F32, 0}, "f16": {gguf.F16, 1}, "q8_0": {gguf.Q8, 7}}
	format, ok := formats[quant]
	if !ok {
		return nil, unsupported(fmt.Sprintf("to %q", quant))
	}
	c := &Conversion{matrixType: format.matrixType}
	var err error
	c.config, err = readConfig(dir)
	if err != nil {
		return nil, err
	}
	if err := c.config.writeMetadata(&c.out); err != nil {
		return nil, err
	}
	c.out.Uint("general.file_type", format.fileType)
	c.out.Uint("general.quantization_version", 2)
	return c, writeTokenizer(dir, c.config, &c.out)
}

// Run reads the safetensors files at the paths in weights, and writes the GGUF file to out.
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

// addTensors adds every tensor that the architecture needs, and fails if any is missing, misshapen or left over.
func (c *Conversion) addTensors(ctx context.Context, stored map[string]storedTensor) error {
	for _, m := range tensorMappings(c.config) {
		source, ok := stored[m.from]
		delete(stored, m.from)
		switch {
		case !ok && m.optional:
			continue
		case !ok:
			return fmt.Errorf("the weights lack %s; is a shard missing?", m.from)
		case elementBytes[source.DType] == 0:
			return unsupported("weights of type " + source.DType)
		case !slices.Equal(source.Shape, m.shape):
			return fmt.Errorf("%s has the shape %d, but config.json implies %d", m.from, source.Shape, m.shape)
		case !source.fitsShape():
			return fmt.Errorf("the data of %s does not match its shape and type; download it again", m.from)
		}
		c.out.Add(convertTensor(ctx, c.config, c.matrixType, m, source))
	}
	// A tied model may still store its output layer, and old checkpoints store RoPE frequencies that llama.cpp computes itself.
	for _, name := range slices.Sorted(maps.Keys(stored)) {
		if name != "lm_head.weight" && !strings.HasSuffix(name, ".rotary_emb.inv_freq") {
			return unsupported("the tensor " + name)
		}
	}
	return nil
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

// readOptionalJSON returns the zero value if the file does not exist.
func readOptionalJSON[T any](dir, name string) (T, error) {
	value, err := readJSON[T](dir, name)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return value, err
}
