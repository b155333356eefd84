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

// llama.cpp's token types.
const (
	normalToken      = 1
	controlToken     = 3
	userDefinedToken = 4
	unusedToken      = 5
)

// tokenizerFile holds the fields of tokenizer.json that the conversion reads.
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

// merge is a BPE merge rule. It decodes from "a b" or from ["a", "b"].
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

// tokenizerConfig holds the fields of tokenizer_config.json that the conversion reads.
type tokenizerConfig struct {
	BOS      tokenName    `json:"bos_token"`
	EOS      tokenName    `json:"eos_token"`
	Template chatTemplate `json:"chat_template"`
}

// tokenName decodes from a string, or from an object that has the string as its content.
type tokenName struct{ Content string }

func (n *tokenName) UnmarshalJSON(data []byte) error {
	if bytes.HasPrefix(data, []byte("{")) {
		return json.Unmarshal(data, (*struct{ Content string })(n))
	}
	return json.Unmarshal(data, &n.Content)
}

// chatTemplate decodes from a string, or from a list of named templates, of which it takes those named "default" and "tool_use".
type chatTemplate struct{ plain, toolUse string }

func (t *chatTemplate) UnmarshalJSON(data []byte) error {
	if !bytes.HasPrefix(data, []byte("[")) {
		return json.Unmarshal(data, &t.plain)
	}
	var named []struct{ Name, Template string }
	err := json.Unmarshal(data, &named)
	for _, candidate := range named {
		switch candidate.Name {
		case "default":
			t.plain = candidate.Template
		case "tool_use":
			t.toolUse = candidate.Template
		}
	}
	return err
}

// writeTokenizer adds the vocabulary, the merges, the special tokens and the chat template to a GGUF file.
func writeTokenizer(dir string, c config, out *gguf.Writer) error {
	file, err := readJSON[tokenizerFile](dir, "tokenizer.json")
	if errors.Is(err, fs.ErrNotExist) {
		return unsupported("a model without tokenizer.json")
	}
	if err != nil {
		return err
	}
	preTokenizer, err := preTokenizerName(file)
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
	out.String("tokenizer.ggml.pre", preTokenizer)
	out.Strings("tokenizer.ggml.tokens", tokens)
	out.Ints("tokenizer.ggml.token_type", kinds)
	out.Strings("tokenizer.ggml.merges", merges)
	out.Bool("tokenizer.ggml.add_bos_token", file.PostProcessor.addsStartToken())

	settings, err := readOptionalJSON[tokenizerConfig](dir, "tokenizer_config.json")
	if err != nil {
		return err
	}
	if template, err := os.ReadFile(filepath.Join(dir, "chat_template.jinja")); err == nil {
		// Line ends are normalized as Python does when it reads a text file.
		settings.Template.plain = strings.ReplaceAll(string(bytes.TrimPrefix(template, byteOrderMark)), "\r\n", "\n")
	}
	if settings.Template.plain != "" {
		out.String("tokenizer.chat_template", settings.Template.plain)
	}
	if settings.Template.toolUse != "" {
		out.String("tokenizer.chat_template.tool_use", settings.Template.toolUse)
	}
	return writeSpecialTokens(dir, c, settings, tokens, out)
}

func writeSpecialTokens(dir string, c config, settings tokenizerConfig, tokens []string, out *gguf.Writer) error {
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
	// GGUF has three keys for end tokens. llama.cpp recognises the other common end tokens by their text.
	for i, key := range []string{"eos", "eot", "eom"}[:min(3, len(ends))] {
		out.Uint("tokenizer.ggml."+key+"_token_id", ends[i])
	}
	// A model that names no start token gets its end token in that role.
	starts := append(valid(settings.BOS, c.BOS...), ends[0])
	out.Uint("tokenizer.ggml.bos_token_id", starts[0])
	return nil
}

// tokens lists each token's text and type by id, padded with unused tokens to the size of the embedding matrix.
func (f tokenizerFile) tokens(size int) (tokens []string, kinds []int32, err error) {
	var vocabulary map[string]int
	if err := json.Unmarshal(f.Model.Vocabulary, &vocabulary); err != nil {
		return nil, nil, fmt.Errorf("read the vocabulary in tokenizer.json: %w", err)
	}
	tokens = make([]string, size)
	kinds = make([]int32, size)
	for id := range tokens {
		tokens[id] = fmt.Sprintf("[PAD%d]", id)
		kinds[id] = unusedToken
	}
	set := func(id int, text string, kind int32) {
		if id < 0 || id >= size {
			err = fmt.Errorf("tokenizer.json has the token id %d, but vocab_size in config.json is %d", id, size)
			return
		}
		tokens[id] = text
		kinds[id] = kind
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
