package compare

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/baton/baton/benchmarks/internal/report"
	"github.com/baton/baton/benchmarks/load"
	"github.com/baton/baton/benchmarks/score"
	"github.com/baton/baton/benchmarks/workload"
	"github.com/baton/baton/services/term/progress"
)

const runsFolder = "runs"

var runHeader = report.Header{Format: "baton-compare-run", Version: 1}

// identity is everything that a run depends on. Its hash names the run's file, so a changed experiment measures only its new runs.
type identity struct {
	Arm *arm `json:"arm"`
	// Binary is the digest of the program that is started.
	Binary         string              `json:"binary_sha256,omitempty"`
	SimProfiles    string              `json:"sim_profiles,omitempty"`
	Schedule       load.Schedule       `json:"schedule"`
	RequestOptions load.RequestOptions `json:"asking"`
	Workload       *workload.Source    `json:"workload"`
	Rate           float64             `json:"rate"`
	Repeat         int                 `json:"repeat"`
}

// storedRun is the content of one run's file.
type storedRun struct {
	report.Header
	report.Origin
	Identity json.RawMessage `json:"identity"`
	// Model is the name under which the server gave its model.
	Model   string       `json:"model,omitempty"`
	Workers load.Workers `json:"workers,omitempty"`
	Run     score.Run    `json:"run"`
}

// describe says what served the run.
func (s storedRun) describe(a *arm) string {
	if len(s.Workers) > 0 {
		return s.Workers.Describe()
	}
	server := a.URL
	if a.Command != nil {
		server = filepath.Base(a.Command[0])
	}
	return cmp.Or(s.Model, "an unnamed model") + ", served by " + server
}

// runner makes an experiment's runs, or reads them from an earlier attempt.
type runner struct {
	config  Config
	display progress.Display
	// digests caches the digest of each program by its path.
	digests map[string]string
	// fresh has the names of the run files that this process measured, and resumed those that it found.
	fresh, resumed map[string]bool
}

// Run measures the runs that the folder c.Out does not hold yet, and writes the result there.
func Run(ctx context.Context, c Config, display progress.Display) (*Result, error) {
	points, err := c.points()
	if err != nil {
		return nil, err
	}
	c = c.withDefaultLoad(points[0].source)
	r := &runner{config: c, display: display, digests: map[string]string{}, fresh: map[string]bool{}, resumed: map[string]bool{}}
	if err := report.Folder(filepath.Join(c.Out, runsFolder)).Prepare(); err != nil {
		return nil, err
	}
	for repeat := range c.Repeats {
		for _, p := range points {
			if err := r.interleave(ctx, p, repeat); err != nil {
				display.Say(fmt.Sprintf("%d runs are kept in %s; the same command goes on from there.", len(r.fresh)+len(r.resumed), c.Out))
				return nil, err
			}
		}
	}
	result := newResult(c, points, len(r.resumed))
	return result, result.save(report.Folder(c.Out))
}

// programDigest identifies the program that an arm starts. It is empty for a server that is already running.
func (r *runner) programDigest(a *arm) (string, error) {
	if a.base != nil {
		return "", nil
	}
	path, err := exec.LookPath(a.command(r.config.Local).Path)
	if err == nil && r.digests[path] == "" {
		r.digests[path], err = digestOf(path)
	}
	return r.digests[path], err
}

func digestOf(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	digest := sha256.New()
	_, err = io.Copy(digest, file)
	return fmt.Sprintf("%x", digest.Sum(nil)), err
}

// interleave makes one repeat's runs at a point. The arms take turns, and each round begins with another arm,
// so that a drift in the machine's speed falls on all of them alike.
func (r *runner) interleave(ctx context.Context, p *point, repeat int) error {
	for round := 0; ; round++ {
		anyRan := false
		for turn := range p.arms {
			a := p.arms[(turn+round+repeat)%len(p.arms)]
			rate, more := r.config.Next(p.source, a.runs[repeat])
			if !more {
				continue
			}
			anyRan = true
			stored, err := r.readOrMeasure(ctx, a, p.source, rate, repeat)
			if err != nil {
				return fmt.Errorf("the arm %s: %w", a.Name, err)
			}
			// A run from an earlier attempt may have been scored under another objective.
			stored.Run.Attainment = r.config.Objectives[0].Attainment(stored.Run.Samples)
			a.runs[repeat] = append(a.runs[repeat], stored.Run)
			if stored.Run.OutputRate >= a.busiest.OutputRate {
				a.busiest = stored.Run
				a.workers = stored.Workers
				a.Ran = stored.describe(a)
			}
		}
		if !anyRan {
			return nil
		}
	}
}

// readOrMeasure returns a run from its file, or measures it and writes that file.
func (r *runner) readOrMeasure(ctx context.Context, a *arm, source *workload.Source, rate float64, repeat int) (storedRun, error) {
	binary, err := r.programDigest(a)
	if err != nil {
		return storedRun{}, err
	}
	// The settings that only choose or score runs are no part of a run's identity.
	schedule := r.config.Schedule
	schedule.Rates = nil
	schedule.Search = false
	schedule.SearchRuns = 0
	schedule.Objectives = nil
	id := identity{
		Arm: &arm{Name: a.Name, Flags: a.Flags, Command: a.Command, URL: a.URL}, Binary: binary, Schedule: schedule,
		RequestOptions: r.config.RequestOptions, Workload: source, Rate: rate, Repeat: repeat,
	}
	if a.isLocal() {
		id.SimProfiles = r.config.Local.Digest
	}
	encoded, err := json.Marshal(id)
	if err != nil {
		return storedRun{}, err
	}
	name := filepath.Join(runsFolder, fmt.Sprintf("%.8x.json", sha256.Sum256(encoded)))
	stored, err := report.ReadJSON[storedRun](filepath.Join(r.config.Out, name), "", runHeader)
	switch {
	case err == nil && len(stored.Run.Samples) > 0:
		if !r.fresh[name] {
			r.resumed[name] = true
		}
		return stored, nil
	case !errors.Is(err, fs.ErrNotExist):
		return stored, fmt.Errorf("%w; delete the file to measure that run again", cmp.Or(err, errors.New(name+" has no samples")))
	}
	label := fmt.Sprintf("Repeat %d of %d: %s at", repeat+1, r.config.Repeats, a.Name)
	stored, err = r.measure(ctx, a, source, load.RunOptions{Rate: rate, Repeat: repeat, Name: label, Display: r.display})
	if err != nil {
		return stored, err
	}
	stored.Identity = encoded
	r.fresh[name] = true
	return stored, report.WriteJSON(report.Folder(r.config.Out), name, stored)
}

// measure makes one run. A server that it starts lives only for this run, so that each arm has the hardware to itself.
func (r *runner) measure(ctx context.Context, a *arm, source *workload.Source, o load.RunOptions) (storedRun, error) {
	stored := storedRun{Header: runHeader, Origin: report.Here()}
	target, stop, err := a.open(ctx, r.config)
	if err != nil {
		return stored, err
	}
	defer stop()
	if _, err := r.config.WarmUp(ctx, target, source, r.display); err != nil {
		return stored, err
	}
	stopWatching := target.WatchCosts(ctx)
	stored.Run, err = r.config.Run(ctx, target, source, o)
	stopWatching()
	if err != nil {
		return stored, err
	}
	err = target.RefreshWorkers(ctx)
	stored.Model = target.Model
	stored.Workers = target.Workers
	return stored, err
}
