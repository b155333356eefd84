package llamalib

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/baton/baton/services/progress"
)

const condaLimit = time.Hour

func condaTool() string {
	for _, name := range []string{"micromamba", "mamba", "conda"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	return ""
}

// installConda leaves the variant to the solver, which prefers CUDA where there is a driver.
func installConda(ctx context.Context, folder string, display progress.Display) (string, error) {
	tool := condaTool()
	if tool == "" {
		return "", errors.New("none of micromamba, mamba and conda is on PATH; install one, or use --from release")
	}
	ctx, cancel := context.WithTimeout(ctx, condaLimit)
	defer cancel()
	task := display.Start(fmt.Sprintf("Installing llama.cpp b%s with %s", Build, filepath.Base(tool)), 0, -1)
	defer task.End()

	prefix := filepath.Join(folder, "env")
	command := exec.CommandContext(ctx, tool, "create", "--yes", "--quiet", "--prefix", prefix,
		"--override-channels", "--channel", "conda-forge", "llama.cpp="+Build)
	command.WaitDelay = time.Second
	if output, err := command.CombinedOutput(); err != nil {
		const shown = 1500
		return "", fmt.Errorf("%s: %w\n%s\nTry again, or run `baton engine install --from release`",
			tool, err, strings.TrimSpace(string(output[max(0, len(output)-shown):])))
	}
	return locate(prefix)
}
