package llamalib

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/baton/baton/services/host/cache"
)

// candidate is one build that a source offers.
type candidate struct {
	// installation is the candidate's future entry in the index, except for its Folder.
	installation
	label string // names the candidate in messages
	// needsGPU is set for a build that is of no use unless it detects a GPU.
	needsGPU bool
	// unusable, if set, is the reason why the candidate cannot be installed on this machine.
	unusable error
	// fill downloads or builds the libraries into librariesFolder below an empty folder.
	fill func(ctx context.Context, folder string) error
}

// installer finds and makes the installations under root.
type installer struct {
	Options
	root string
}

// backends lists the backends to try, best first.
func (in *installer) backends() []Backend {
	if in.Backend != "" {
		return []Backend{in.Backend}
	}
	return in.Host.backends()
}

// findInstalled returns the latest installation from a source that suits the options and passes the check.
// It takes no lock, so that it also works on a read-only cache.
func (in *installer) findInstalled(ctx context.Context, from Source) (Library, bool) {
	for _, i := range readIndex(in.root).Installations {
		library := i.library(in.root)
		if from != Auto && from != i.From || !in.suits(i) {
			continue
		}
		_, err := in.Check(ctx, library.Dir)
		if err == nil {
			return library, true
		}
		if ctx.Err() == nil {
			in.Progress.Say(fmt.Sprintf("Not using the finished installation: %v", err))
		}
	}
	return Library{}, false
}

// suits reports whether an installation runs on this host and has what the options ask for.
func (in *installer) suits(i installation) bool {
	library := i.library(in.root)
	_, hasServer := library.Server()
	return i.runsOn(in.Host) &&
		(hasServer || !in.Server) &&
		(in.Backend == "" || in.Backend == library.backend()) &&
		(in.SourceDir == "" || realPath(in.SourceDir) == i.SourceDir)
}

// installFrom installs the first of a source's candidates that works.
func (in *installer) installFrom(ctx context.Context, source Source) (Library, error) {
	var candidates []candidate
	var err error
	switch source {
	case Release:
		candidates, err = archiveCandidates(ctx, in.Options, in.backends(), in.root)
	case Conda:
		candidates, err = condaCandidates(in.Options)
	default:
		candidates, err = sourceCandidates(in.Options, in.backends())
	}
	if err != nil {
		return Library{}, err
	}
	for i, c := range candidates {
		library, err := in.install(ctx, c)
		if err == nil || ctx.Err() != nil || i == len(candidates)-1 {
			return library, err
		}
		in.Progress.Say(fmt.Sprintf("Not using %s: %v", c.label, err))
	}
	return Library{}, fmt.Errorf("there is none for %s on %s/%s", in.backends()[0].name(), in.Host.OS, in.Host.Arch)
}

// install makes a candidate the installation in use. It reuses the files if another process has installed it meanwhile.
func (in *installer) install(ctx context.Context, c candidate) (Library, error) {
	if c.unusable != nil {
		return Library{}, c.unusable
	}
	unlock, err := cache.Lock(ctx, filepath.Join(in.root, "lock"), func() {
		in.Progress.Say("Waiting for another process that is installing llama.cpp")
	})
	if err != nil {
		return Library{}, err
	}
	defer unlock()
	for _, i := range readIndex(in.root).Installations {
		if i.Name == c.Name && in.suits(i) && in.check(ctx, c, i.library(in.root)) == nil {
			return i.library(in.root), record(in.root, i)
		}
	}

	// A conda environment cannot be moved, so the files go straight into their final folder. The installation is
	// still atomic, because the folder has a new name and is unknown until the index points to it.
	replaced, _ := filepath.Glob(filepath.Join(in.root, c.Name+"@*"))
	folder, err := os.MkdirTemp(in.root, c.Name+"@")
	if err != nil {
		return Library{}, err
	}
	library, err := in.fill(ctx, c, folder)
	if err != nil {
		_ = os.RemoveAll(folder)
		return Library{}, err
	}
	for _, old := range replaced {
		_ = os.RemoveAll(old)
	}
	return library, nil
}

// fill installs a candidate into folder, checks it, and records it in the index.
func (in *installer) fill(ctx context.Context, c candidate, folder string) (Library, error) {
	if err := os.Chmod(folder, 0o755); err != nil {
		return Library{}, err
	}
	if err := c.fill(ctx, folder); err != nil {
		return Library{}, err
	}
	dir, err := Locate(filepath.Join(folder, librariesFolder))
	if err != nil {
		return Library{}, err
	}
	library := Library{Dir: dir, From: c.From}
	if err := in.check(ctx, c, library); err != nil {
		return Library{}, err
	}
	c.Folder, err = filepath.Rel(in.root, dir)
	if err != nil {
		return Library{}, err
	}
	return library, record(in.root, c.installation)
}

// librariesFolder is the subfolder in which a candidate leaves its libraries, or a tree in which Locate finds them.
const librariesFolder = "files"

func (in *installer) check(ctx context.Context, c candidate, library Library) error {
	gpus, err := in.Check(ctx, library.Dir)
	_, hasServer := library.Server()
	switch {
	case err != nil:
		return err
	case in.Backend != "" && in.Backend != library.backend():
		return fmt.Errorf("it is for %s", library.backend().name())
	// A named backend is installed even where its GPU is absent, as in the build of an image.
	case c.needsGPU && in.Backend == "" && gpus == 0:
		return errors.New("it sees no GPU here; the driver may be missing, or the C library too old")
	case in.Server && !hasServer:
		return errors.New("it has no llama-server")
	}
	return nil
}
