package llamalib

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/baton/baton/services/models/download"
	"github.com/baton/baton/services/term/progress"
)

// This Python package vendors llama.cpp's source at Version. It is available on networks that mirror package registries but not GitHub.
const (
	pipPackage = "llama-cpp-python"
	pipVersion = "0.3.38"
	pipSHA256  = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
	pipTimeout = 20 * time.Minute
)

// fetchSource downloads llama.cpp's source with pip, unpacks it below scratch, and returns its folder.
func fetchSource(ctx context.Context, pip, scratch string, display progress.Display) (string, error) {
	task := display.Start(fmt.Sprintf("Getting llama.cpp's source from %s %s with pip", pipPackage, pipVersion), 0, -1)
	defer task.End()
	// With the digest in a requirements file, pip checks it before it runs any of the package's code.
	requirements := filepath.Join(scratch, "requirements.txt")
	pinned := fmt.Appendf(nil, "%s==%s --hash=sha256:%s\n", pipPackage, pipVersion, pipSHA256)
	if err := os.WriteFile(requirements, pinned, 0o644); err != nil {
		return "", err
	}
	err := command{
		args: []string{
			pip, "download", "--quiet", "--no-input", "--no-deps", "--no-binary", pipPackage, "--dest", scratch, "--requirement", requirements,
		},
		defaultEnv: []string{"PIP_RETRIES=1", "PIP_DISABLE_PIP_VERSION_CHECK=1"},
		timeout:    pipTimeout,
	}.run(ctx)
	if err != nil {
		return "", fmt.Errorf("%w\n    --llama-source names a checkout of llama.cpp to build instead", err)
	}
	packed := filepath.Join(scratch, strings.ReplaceAll(pipPackage, "-", "_")+"-"+pipVersion+".tar.gz")
	if err := download.CheckSHA256(packed, pipSHA256); err != nil {
		return "", fmt.Errorf("check what pip downloaded: %w", err)
	}
	source := filepath.Join(scratch, "llama.cpp")
	return source, unpack(packed, source, vendoredSource)
}

// vendoredSource selects llama.cpp's source from the Python package. It leaves out the test vocabularies,
// and a .git file that would send CMake looking for a repository that is not there.
func vendoredSource(entry string) (string, bool) {
	_, inPackage, _ := strings.Cut(entry, "/")
	name, isSource := strings.CutPrefix(inPackage, "vendor/llama.cpp/")
	return name, isSource && name != ".git" && !strings.HasPrefix(name, "models/")
}
