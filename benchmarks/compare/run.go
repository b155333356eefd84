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

// identity is all that a run depends on. Its hash names the run's file, so a changed experiment measures only what is new.
type identity struct {
	Arm *arm `json:"arm"`
	// Binary is the digest of the program that is started.
	Binary   string           `json:"binary_sha256,omitempty"`
	Schedule load.Schedule    `json:"schedule"`
	Asking   load.Asking      `json:"asking"`
	Workload *workload.Source `json:"workload"`
	Rate     float64          `json:"rate"`
	Repeat   int              `json:"repeat"`
}

type storedRun struct {
	report.Header
	report.Origin
	Identity json.RawMessage `json:"identity"`
	Workers  load.Workers    `json:"workers,omitempty"`
	Run      score.Run       `json:"run"`
}

// Check finds an experiment's faults, before anything is downloaded.
func Check(c Config) error {
	_, err := c.points()
	return err
}

type runner struct {
	Config
	display progress.Display
	digests map[string]string
	// fresh has the files that this process measured, and resumed those that it found.
	fresh, resumed map[string]bool
}

// Run measures what the folder does not hold yet, and writes the results there.
func Run(ctx context.Context, c Config, display progress.Display) (*Result, error) {
	points, err := c.points()
	if err != nil {
		return nil, err
	}
	r := &runner{Config: c, display: display, digests: map[string]string{}, fresh: map[string]bool{}, resumed: map[string]bool{}}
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
	result := conclude(c, points, len(r.resumed))
	return result, result.save(report.Folder(c.Out))
}

func (r *runner) digestFor(a *arm) (_ string, err error) {
	if a.base != nil {
		return "", nil
	}
	path, err := exec.LookPath(a.command(r.Local).Path)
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

// interleave gives each arm one run in turn, beginning with another each time, so that a machine's drift falls on all alike.
func (r *runner) interleave(ctx context.Context, p *point, repeat int) error {
	for step, busy := 0, true; busy; step++ {
		busy = false
		for turn := range p.arms {
			a := p.arms[(turn+step+repeat)%len(p.arms)]
			rate, more := r.Next(p.source, a.runs[repeat])
			if !more {
				continue
			}
			stored, err := r.obtain(ctx, a, p.source, rate, repeat)
			if err != nil {
				return fmt.Errorf("the arm %s: %w", a.Name, err)
			}
			stored.Run.Attainment = r.Objectives[0].Attainment(stored.Run.Samples)
			a.runs[repeat], busy = append(a.runs[repeat], stored.Run), true
			if stored.Run.OutputRate >= a.busiest.OutputRate {
				a.workers, a.busiest = stored.Workers, stored.Run
			}
		}
	}
	return nil
}

func (r *runner) obtain(ctx context.Context, a *arm, source *workload.Source, rate float64, repeat int) (storedRun, error) {
	id := identity{Arm: a, Schedule: r.Schedule, Asking: r.Asking, Workload: source, Rate: rate, Repeat: repeat}
	// These choose and judge runs, but do not change one.
	id.Schedule.Rates, id.Schedule.Search, id.Schedule.SearchRuns, id.Schedule.Objectives = nil, false, 0, nil
	binary, err := r.digestFor(a)
	id.Binary = binary
	if err != nil {
		return storedRun{}, err
	}
	encoded, err := json.Marshal(id)
	if err != nil {
		return storedRun{}, err
	}
	name := filepath.Join(runsFolder, fmt.Sprintf("%.8x.json", sha256.Sum256(encoded)))
	stored, err := report.ReadJSON[storedRun](filepath.Join(r.Out, name), "", runHeader)
	switch {
	case err == nil && len(stored.Run.Samples) > 0:
		if !r.fresh[name] {
			r.resumed[name] = true
		}
		return stored, nil
	case !errors.Is(err, fs.ErrNotExist):
		return stored, fmt.Errorf("%w; delete the file to measure that run again", cmp.Or(err, errors.New(name+" has no samples")))
	}
	stored = storedRun{Header: runHeader, Origin: report.Here(), Identity: encoded}
	turn := load.Turn{Rate: rate, Repeat: repeat, Name: fmt.Sprintf("Repeat %d of %d: %s at", repeat+1, r.Repeats, a.Name), Display: r.display}
	stored.Run, stored.Workers, err = r.measure(ctx, a, source, turn)
	if err != nil {
		return stored, err
	}
	r.fresh[name] = true
	return stored, report.WriteJSON(report.Folder(r.Out), name, stored)
}

// measure has the hardware to itself: a server of ours lives for this one run.
func (r *runner) measure(ctx context.Context, a *arm, source *workload.Source, turn load.Turn) (run score.Run, _ load.Workers, _ error) {
	target, stop, err := a.open(ctx, r.Config)
	if err != nil {
		return run, nil, err
	}
	defer stop()
	if _, err := r.WarmUp(ctx, target, source, r.display); err != nil {
		return run, nil, err
	}
	stopWatching := target.Watch(ctx)
	run, err = r.Send(ctx, target, source, turn)
	stopWatching()
	if err != nil {
		return run, nil, err
	}
	err = target.Survey(ctx)
	return run, target.Workers, err
}
