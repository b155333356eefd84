package models

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/baton/baton/services/models/gguf"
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

var (
	// draftFile matches a draft head, which is named by a prefix or kept in a folder of that name.
	// Inside a name only lower case counts, since "Model-MTP-Q4_K_M.gguf" is a whole model that has such a head.
	draftFile    = regexp.MustCompile(`(?i:(^|/)(mtp|eagle3|dflash|dspark)[-_./])|[-_.](mtp|eagle3|dflash|dspark)[-.]`)
	quantization = regexp.MustCompile(`(?i)[-_./](i?q\d|b?f16|f32|mxfp4)`)
)

// isHelper reports whether a GGUF file only accompanies a model: a draft head, a projector or an importance matrix.
func isHelper(path string) bool {
	name := strings.ToLower(filepath.Base(path))
	// "Model-Q4_K_M-imatrix.gguf" is a model that was quantized with an importance matrix.
	isMatrix := strings.HasPrefix(name, "imatrix") || strings.Contains(strings.ToLower(path), "imatrix") && !quantization.MatchString(path)
	return isMatrix || draftFile.MatchString(path) || strings.Contains(name, "mmproj") || strings.HasPrefix(name, ".")
}

// chooseGGUF returns the shards of the one model that quant, or a whole file name, picks.
func chooseGGUF(files []string, quant string) ([]string, error) {
	var models, helpers []string
	for _, file := range files {
		first := gguf.Shards(file)[0]
		named := quant == first || quant == filepath.Base(first)
		switch {
		case !isGGUF(file) || slices.Contains(models, first):
		case isHelper(file) && !named:
			helpers = append(helpers, file)
		default:
			models = append(models, first)
		}
	}
	if len(models) == 0 && len(helpers) > 0 {
		return nil, fmt.Errorf("its GGUF files look like draft heads or other helpers, not models; add \":\" and a file name to take one anyway: %s", strings.Join(helpers, ", "))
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
