package settings

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/baton/baton/services/term/plaintext"
)

// ReadTemplate reads a chat template, from a Jinja file or from a tokenizer_config.json.
func ReadTemplate(path string) (string, error) {
	text, err := plaintext.Read(path)
	if err != nil {
		return "", err
	}
	// A damaged tokenizer_config.json must not pass as Jinja: it would compile, and end up in every prompt.
	if !json.Valid([]byte(text)) && !strings.Contains(text, `"chat_template":`) {
		// Jinja drops a template's last newline too.
		return strings.TrimSuffix(text, "\n"), nil
	}
	var config struct {
		Template string `json:"chat_template"`
	}
	if err := json.Unmarshal([]byte(text), &config); err != nil {
		return "", fmt.Errorf("it looks like a tokenizer_config.json, but: %w; give the Jinja file", err)
	}
	if config.Template == "" {
		return "", errors.New("it is JSON without a chat_template string; give the Jinja file")
	}
	return config.Template, nil
}

// ReadSecret reads a file that holds a secret on one line.
func ReadSecret(path string) (string, error) {
	text, err := plaintext.Read(path)
	text = strings.TrimSpace(text)
	if err == nil && (text == "" || strings.Contains(text, "\n")) {
		err = errors.New("it must hold the secret on one line, and nothing else")
	}
	return text, err
}
