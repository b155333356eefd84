package settings

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxTextBytes = 4 << 20

// readText takes a file as editors save it: with or without a byte order mark, and with any line ends.
func readText(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	content, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(encoding.Nop.NewDecoder())), maxTextBytes+1))
	switch {
	case err != nil:
		return "", err
	case len(content) > maxTextBytes:
		return "", fmt.Errorf("it is larger than %d MiB", maxTextBytes>>20)
	case !utf8.Valid(content) || strings.Contains(string(content), "\x00"):
		return "", errors.New("it is not text in UTF-8; save it as that")
	}
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(content)), nil
}

// ReadTemplate reads a chat template, from a Jinja file or from a tokenizer_config.json.
func ReadTemplate(path string) (string, error) {
	text, err := readText(path)
	if err != nil {
		return "", err
	}
	// Broken JSON would compile as Jinja, and end up in every prompt.
	if !json.Valid([]byte(text)) && !strings.Contains(text, `"chat_template":`) {
		// Jinja drops it too.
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

// ReadSecret reads a file of one line.
func ReadSecret(path string) (string, error) {
	text, err := readText(path)
	if text = strings.TrimSpace(text); err == nil && (text == "" || strings.Contains(text, "\n")) {
		err = errors.New("it must hold the secret on one line, and nothing else")
	}
	return text, err
}
