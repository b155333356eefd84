package workload

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// parseFolder adds the conversations in a folder's JSON files to t, in the order of the files' names.
func parseFolder(t *trace, folder string, wanted int) error {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return errors.Unwrap(err) // the caller names the path
	}
	entries = slices.DeleteFunc(entries, func(e os.DirEntry) bool { return e.IsDir() || !isJSONName(e.Name()) })
	if len(entries) == 0 {
		return errors.New("the folder has no .json or .jsonl files")
	}
	for _, entry := range entries {
		if t.full() {
			break
		}
		if err := parseFile(t, filepath.Join(folder, entry.Name()), wanted); err != nil {
			return fmt.Errorf("%s: %w", entry.Name(), err)
		}
		if len(t.requests) > 0 && !t.hasConversations() {
			return fmt.Errorf("%s: it is not a conversation with requests; give a trace of another kind as a single file", entry.Name())
		}
	}
	return nil
}

// isJSONName leaves out hidden files, such as those that macOS puts beside each file in an archive.
func isJSONName(name string) bool {
	extension := filepath.Ext(strings.TrimSuffix(strings.ToLower(name), ".gz"))
	return !strings.HasPrefix(name, ".") && (extension == ".json" || extension == ".jsonl")
}
