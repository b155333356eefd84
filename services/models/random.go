package models

import (
	"context"
	"fmt"
	"io"
	"path/filepath"

	"github.com/dustin/go-humanize"
	"github.com/shirou/gopsutil/v4/disk"

	"github.com/baton/baton/services/models/internal/random"
	"github.com/baton/baton/services/term/progress"
)

// RandomPrefix begins the name of a model with random weights, such as "random:llama-3.1-8b".
const RandomPrefix = "random:"

// writeRandom returns the path of the random-weight model with a shape's name, which it generates unless the cache has it.
func writeRandom(ctx context.Context, name, cacheDir string, display progress.Display) (string, error) {
	shape, err := random.Find(name)
	if err != nil {
		return "", err
	}
	path := filepath.Join(cacheDir, fmt.Sprintf("random-v%d", random.Version), shape.FileName())
	return path, writeOnce(ctx, path, display, func(out io.Writer) error {
		model := random.New(shape)
		if space, err := disk.UsageWithContext(ctx, filepath.Dir(path)); err == nil && space.Free < uint64(model.Size()) {
			return fmt.Errorf("it takes %s, and %s has only %s free; take a smaller shape or another --cache-dir",
				humanize.IBytes(uint64(model.Size())), filepath.Dir(path), humanize.IBytes(space.Free))
		}
		return model.Write(ctx, out, display)
	})
}
