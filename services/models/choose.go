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

// stem returns a GGUF file's name without its shard number and extension.
func stem(path string) string {
	name := filepath.Base(path)
	if isGGUF(name) {
		name = name[:len(name)-len(".gguf")]
	}
	return shardSuffix.ReplaceAllString(name, "")
}

var (
	// draftFile matches the file of a speculative-decoding draft head, marked by a prefix, a folder or a word in its name.
	// Inside a name only lower case matches, because "Model-MTP-Q4_K_M.gguf" is a whole model that includes such a head.
	draftFile    = regexp.MustCompile(`(?i:(^|/)(mtp|eagle3|dflash|dspark)[-_./])|[-_.](mtp|eagle3|dflash|dspark)[-.]`)
	quantization = regexp.MustCompile(`(?i)[-_./](i?q\d|b?f16|f32|mxfp4)`)
)

// isAuxiliary reports whether a GGUF file only accompanies a model: a draft head, a multimodal projector,
// an importance matrix or a hidden file.
func isAuxiliary(path string) bool {
	name := strings.ToLower(filepath.Base(path))
	// "Model-Q4_K_M-imatrix.gguf" is a model that was quantized with an importance matrix.
	mentionsMatrix := strings.Contains(strings.ToLower(path), "imatrix")
	isMatrix := strings.HasPrefix(name, "imatrix") || mentionsMatrix && !quantization.MatchString(path)
	return isMatrix || draftFile.MatchString(path) || strings.Contains(name, "mmproj") || strings.HasPrefix(name, ".")
}

// chooseGGUF picks one model among a repository's files, and returns its shards. quant is a quantization
// or a whole file name. If quant is empty, Q4_K_M is preferred, then Q8_0, then the only model there is.
func chooseGGUF(files []string, quant string) ([]string, error) {
	var models, auxiliary []string
	for _, file := range files {
		first := gguf.Shards(file)[0]
		named := quant == first || quant == filepath.Base(first)
		switch {
		case !isGGUF(file) || slices.Contains(models, first):
		case isAuxiliary(file) && !named:
			auxiliary = append(auxiliary, file)
		default:
			models = append(models, first)
		}
	}
	if len(models) == 0 && len(auxiliary) > 0 {
		return nil, fmt.Errorf("its GGUF files look like draft heads or other helpers, not models; "+
			"add \":\" and a file name to take one anyway: %s", strings.Join(auxiliary, ", "))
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

// matching returns the models that quant names. It matches whole words: F16 is not BF16, and Q4_K is not Q4_K_M.
func matching(models []string, quant string) []string {
	word := regexp.MustCompile(`(?i)(^|[-._])` + regexp.QuoteMeta(quant) + `($|[-.])`)
	return slices.DeleteFunc(slices.Clone(models), func(model string) bool {
		return model != quant && filepath.Base(model) != quant && !word.MatchString(stem(model))
	})
}
