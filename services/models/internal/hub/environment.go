package hub

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/baton/baton/services/term/plaintext"
)

// environment holds the settings from the HF_* variables, interpreted as Hugging Face's own tools interpret them.
type environment struct {
	endpoint, token string
	cacheDir        string
	offline         bool
}

func readEnvironment() (environment, error) {
	home := cmp.Or(os.Getenv("HF_HOME"), filepath.Join(cmp.Or(os.Getenv("XDG_CACHE_HOME"), "~/.cache"), "huggingface"))
	cacheDir, err := expand(cmp.Or(os.Getenv("HF_HUB_CACHE"), filepath.Join(home, "hub")))
	if err != nil {
		return environment{}, err
	}
	token, err := readToken(home)
	return environment{
		endpoint: strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co"), "/"),
		token:    strings.TrimSpace(token),
		cacheDir: cacheDir,
		offline:  slices.Contains([]string{"1", "true", "yes", "on"}, strings.ToLower(os.Getenv("HF_HUB_OFFLINE"))),
	}, err
}

// readToken returns no token if none was saved, since public models need none.
func readToken(home string) (string, error) {
	if token := os.Getenv("HF_TOKEN"); token != "" {
		return token, nil
	}
	named := os.Getenv("HF_TOKEN_PATH")
	path, err := expand(cmp.Or(named, filepath.Join(home, "token")))
	if err != nil {
		return "", err
	}
	token, err := plaintext.Read(path)
	if err != nil && named != "" && !errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("read the file that HF_TOKEN_PATH names: %w", err)
	}
	return token, nil
}

// expand replaces environment variables and a leading "~" in a path, because service files and container settings do not.
func expand(path string) (string, error) {
	path = os.ExpandEnv(path)
	if path == "~" || strings.HasPrefix(path, "~/") {
		home, err := os.UserHomeDir()
		if err != nil {
			return "", fmt.Errorf("%w; set HF_HOME to a full path", err)
		}
		path = home + path[1:]
	}
	return filepath.Abs(path)
}
