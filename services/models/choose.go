package models

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/baton/baton/services/gguf"
)

var shardSuffix = regexp.MustCompile(`-\d{5}-of-\d{5}$`)

func isGGUF(path string) bool { return strings.EqualFold(filepath.Ext(path), ".gguf") }

// stem is a GGUF file's name without its shard number and extension.
func stem(path string) string {
	name := filepath.Base(path)
	if isGGUF(name) {
		name = name[:len(name)-len(".gguf")]
	}
	return shardSuffix.ReplaceAllString(name, "")
}

// chooseGGUF returns the shards of the one model that quant, or a whole file name, picks.
func chooseGGUF(files []string, quant string) ([]string, error) {
	var models []string
	for _, file := range files {
		name := strings.ToLower(filepath.Base(file))
		companion := strings.Contains(name, "mmproj") || strings.HasPrefix(name, "imatrix") || strings.HasPrefix(name, ".")
		if first := gguf.Shards(file)[0]; isGGUF(file) && !companion && !slices.Contains(models, first) {
			models = append(models, first)
		}
	}
	if len(models) == 0 {
		return nil, errors.New("it holds neither GGUF nor safetensors files")
	}
	chosen := matching(models, quant)
	if quant == "" {
		chosen = models
		for _, usual := range []string{"Q8_0", "Q4_K_M"} {
			if found := matching(models, usual); len(found) > 0 {
				chosen = found
			}
		}
	}
	// A model offered both whole and in shards counts once.
	chosen = slices.CompactFunc(slices.Clone(chosen), func(a, b string) bool { return stem(a) == stem(b) })
	if len(chosen) != 1 {
		return nil, fmt.Errorf("add \":\" and a quantization or file name that picks one of: %s", strings.Join(models, ", "))
	}
	shards := gguf.Shards(chosen[0])
	for _, shard := range shards {
		if !slices.Contains(files, shard) {
			return nil, fmt.Errorf("its shard %s is missing", shard)
		}
	}
	return shards, nil
}

// matching takes quant as a whole word: F16 is not BF16, and Q4_K is not Q4_K_M.
func matching(models []string, quant string) []string {
	word := regexp.MustCompile(`(?i)(^|[-._])` + regexp.QuoteMeta(quant) + `($|[-.])`)
	return slices.DeleteFunc(slices.Clone(models), func(model string) bool {
		return model != quant && filepath.Base(model) != quant && !word.MatchString(stem(model))
	})
}
