package convert

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/baton/baton/services/models/gguf"
)

// llama.cpp's kinds of token.
const (
	normalToken      = 1
	controlToken     = 3
	userDefinedToken = 4
	unusedToken      = 5
)

// tokenizerFile is tokenizer.json.
type tokenizerFile struct {
	Model struct {
		Type         string          `json:"type"`
		ByteFallback bool            `json:"byte_fallback"`
		Vocabulary   json.RawMessage `json:"vocab"` // its shape depends on Type
		Merges       []merge         `json:"merges"`
	} `json:"model"`
	Added []struct {
		ID      int    `json:"id"`
		Content string `json:"content"`
		Special bool   `json:"special"`
	} `json:"added_tokens"`
	Normalizer    stage `json:"normalizer"`
	PreTokenizer  stage `json:"pre_tokenizer"`
	PostProcessor stage `json:"post_processor"`
}

// merge is "a b" or ["a", "b"].
type merge string

func (m *merge) UnmarshalJSON(data []byte) error {
	if !bytes.HasPrefix(data, []byte("[")) {
		return json.Unmarshal(data, (*string)(m))
	}
	var pair []string
	err := json.Unmarshal(data, &pair)
	*m = merge(strings.Join(pair, " "))
	return err
}

// tokenizerConfig is tokenizer_config.json.
type tokenizerConfig struct {
	BOS      tokenName    `json:"bos_token"`
	EOS      tokenName    `json:"eos_token"`
	Template chatTemplate `json:"chat_template"`
}

// tokenName is a string, or an object with that string as its content.
type tokenName struct{ Content string }

func (n *tokenName) UnmarshalJSON(data []byte) error {
	if bytes.HasPrefix(data, []byte("{")) {
		return json.Unmarshal(data, (*struct{ Content string })(n))
	}
	return json.Unmarshal(data, &n.Content)
}

// chatTemplate is a string, or the default one of a list of named templates.
type chatTemplate string

func (t *chatTemplate) UnmarshalJSON(data []byte) error {
	if !bytes.HasPrefix(data, []byte("[")) {
		return json.Unmarshal(data, (*string)(t))
	}
	var named []struct{ Name, Template string }
	err := json.Unmarshal(data, &named)
	for _, candidate := range named {
		if candidate.Name == "default" {
			*t = chatTemplate(candidate.Template)
		}
	}
	return err
}

func describeTokenizer(dir string, c config, out *gguf.Writer) error {
	file, err := readJSON[tokenizerFile](dir, "tokenizer.json")
	if errors.Is(err, fs.ErrNotExist) {
		return unsupported("a model without tokenizer.json")
	}
	if err != nil {
		return err
	}
	splitter, err := file.splitter()
	if err != nil {
		return err
	}
	tokens, kinds, err := file.tokens(c.Vocabulary)
	if err != nil {
		return err
	}
	merges := make([]string, len(file.Model.Merges))
	for i, m := range file.Model.Merges {
		merges[i] = string(m)
	}
	out.String("tokenizer.ggml.model", "gpt2")
	out.String("tokenizer.ggml.pre", splitter)
	out.Strings("tokenizer.ggml.tokens", tokens)
	out.Ints("tokenizer.ggml.token_type", kinds)
	out.Strings("tokenizer.ggml.merges", merges)
	out.Bool("tokenizer.ggml.add_bos_token", file.PostProcessor.addsStartToken())

	settings, err := readOptionalJSON[tokenizerConfig](dir, "tokenizer_config.json")
	if err != nil {
		return err
	}
	if template, err := os.ReadFile(filepath.Join(dir, "chat_template.jinja")); err == nil {
		// As Python reads a text file.
		settings.Template = chatTemplate(strings.ReplaceAll(string(bytes.TrimPrefix(template, byteOrderMark)), "\r\n", "\n"))
	}
	if settings.Template != "" {
		out.String("tokenizer.chat_template", string(settings.Template))
	}
	return describeSpecialTokens(dir, c, settings, tokens, out)
}

func describeSpecialTokens(dir string, c config, settings tokenizerConfig, tokens []string, out *gguf.Writer) error {
	generation, err := readOptionalJSON[struct {
		EOS tokenIDs `json:"eos_token_id"`
	}](dir, "generation_config.json")
	if err != nil {
		return err
	}
	valid := func(named tokenName, others ...int) (ids []int) {
		for _, id := range append([]int{slices.Index(tokens, named.Content)}, others...) {
			if id >= 0 && id < len(tokens) && !slices.Contains(ids, id) {
				ids = append(ids, id)
			}
		}
		return ids
	}
	ends := valid(settings.EOS, slices.Concat(generation.EOS, c.EOS)...)
	if len(ends) == 0 {
		return errors.New("the model names no end token; set eos_token_id in config.json")
	}
	// GGUF has three places for end tokens. llama.cpp finds the usual further ones by their text.
	for i, key := range []string{"eos", "eot", "eom"}[:min(3, len(ends))] {
		out.Uint("tokenizer.ggml."+key+"_token_id", ends[i])
	}
	out.Uint("tokenizer.ggml.bos_token_id", append(valid(settings.BOS, c.BOS...), ends[0])[0])
	return nil
}

// tokens lists the vocabulary, filled up to the embedding's size.
func (f tokenizerFile) tokens(size int) (tokens []string, kinds []int32, err error) {
	var vocabulary map[string]int
	if err := json.Unmarshal(f.Model.Vocabulary, &vocabulary); err != nil {
		return nil, nil, fmt.Errorf("read the vocabulary in tokenizer.json: %w", err)
	}
	tokens, kinds = make([]string, size), make([]int32, size)
	for id := range tokens {
		tokens[id], kinds[id] = fmt.Sprintf("[PAD%d]", id), unusedToken
	}
	set := func(id int, text string, kind int32) {
		if id < 0 || id >= size {
			err = fmt.Errorf("tokenizer.json has the token id %d, but vocab_size in config.json is %d", id, size)
			return
		}
		tokens[id], kinds[id] = text, kind
	}
	for text, id := range vocabulary {
		if id >= 0 && id < size && kinds[id] == normalToken {
			return nil, nil, fmt.Errorf("tokenizer.json gives two tokens the id %d", id)
		}
		set(id, text, normalToken)
	}
	for _, added := range f.Added {
		if added.Special {
			set(added.ID, added.Content, controlToken)
		} else {
			set(added.ID, added.Content, userDefinedToken)
		}
	}
	return tokens, kinds, err
}
