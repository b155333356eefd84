package sim

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
)

const maxReplayBytes = 16 << 20

// replay holds recorded token sequences for the engine to reproduce. Where two recordings diverge after a common prefix,
// the earlier one is followed.
type replay struct {
	// next has the recorded token that follows each recorded prefix.
	next   map[prefixHash]int32
	digest [sha256.Size]byte
}

// loadReplay reads a file with one JSON array of token ids on each line.
func loadReplay(path string, vocabulary int) (replay, error) {
	content, err := readAtMost(path, maxReplayBytes)
	if err != nil {
		return replay{}, err
	}
	r := replay{next: map[prefixHash]int32{}}
	digest := sha256.New()
	lineNumber := 0
	for line := range bytes.Lines(bytes.TrimPrefix(content, []byte("\ufeff"))) {
		lineNumber++
		if len(bytes.TrimSpace(line)) == 0 {
			continue
		}
		var tokens []int32
		if err := json.Unmarshal(line, &tokens); err != nil {
			return replay{}, fmt.Errorf("line %d of %s must be token ids such as [1, 2, 3]: %w", lineNumber, path, err)
		}
		var h prefixHash
		for _, token := range tokens {
			if token < 0 || int(token) >= vocabulary {
				return replay{}, fmt.Errorf("line %d of %s has token id %d, outside the profile's vocabulary of %d",
					lineNumber, path, token, vocabulary)
			}
			if _, recorded := r.next[h]; !recorded {
				r.next[h] = token
			}
			h = h.extend(token)
		}
		_, _ = fmt.Fprint(digest, tokens)
	}
	if len(r.next) == 0 {
		return replay{}, fmt.Errorf("%s has no tokens; give a list such as [1, 2, 3] on each line", path)
	}
	digest.Sum(r.digest[:0])
	return r, nil
}
