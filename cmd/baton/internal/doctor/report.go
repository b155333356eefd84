package doctor

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/baton/baton/services/term/plaintext"
	"github.com/baton/baton/workers/checkup"
	"github.com/baton/baton/workers/engine/llamacpp"
)

// Outcome is how a check ended.
type Outcome string

// A check is skipped only if it does not apply to this machine.
const (
	pass Outcome = "pass"
	fail Outcome = "fail"
	skip Outcome = "skip"
)

// Check is one line of the report.
type Check struct {
	Name    string  `json:"name"`
	Outcome Outcome `json:"outcome"`
	Detail  string  `json:"detail"`
}

// Report is what `baton doctor` prints.
type Report struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
	Passed  bool   `json:"passed"`

	Baton         string          `json:"baton"`
	Machine       string          `json:"machine"`
	Engine        *llamacpp.Build `json:"engine,omitempty"`
	Model         string          `json:"model,omitempty"`
	RandomWeights bool            `json:"random_weights"`
	Checks        []Check         `json:"checks"`
	Times         []DeviceTimes   `json:"times"`
	Seconds       float64         `json:"seconds"`
}

// DeviceTimes are the timings of one kind of device.
type DeviceTimes struct {
	Placement string          `json:"placement"`
	Streams   []checkup.Times `json:"streams"`
}

func (r *Report) add(name string, outcome Outcome, format string, values ...any) {
	r.Checks = append(r.Checks, Check{Name: name, Outcome: outcome, Detail: fmt.Sprintf(format, values...)})
}

// Failed names the checks that failed.
func (r *Report) Failed() (names []string) {
	for _, c := range r.Checks {
		if c.Outcome == fail && !slices.Contains(names, c.Name) {
			names = append(names, c.Name)
		}
	}
	return names
}

// Print writes the report as text.
func (r *Report) Print(out io.Writer) error {
	var text strings.Builder
	fmt.Fprintf(&text, "Baton:    %s\nMachine:  %s\n", r.Baton, r.Machine)
	if r.Engine != nil {
		fmt.Fprintf(&text, "Engine:   llama.cpp %s with %s\n", r.Engine.Version, strings.Join(r.Engine.CPUFeatures, " "))
		for i, gpu := range r.Engine.GPUs {
			name := strings.TrimSpace(gpu.Name + " " + gpu.BusID)
			fmt.Fprintf(&text, "GPU %d:    %s, %s, %s\n", i, gpu.Description, name, bytesText(float64(gpu.MemoryBytes)))
		}
	}
	if r.Model != "" {
		model := r.Model
		if r.RandomWeights {
			model += " (random weights)"
		}
		fmt.Fprintf(&text, "Model:    %s\n", model)
	}

	text.WriteString("\n")
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, c := range r.Checks {
		outcome := string(c.Outcome)
		if c.Outcome == fail {
			outcome = "FAIL"
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\n", outcome, c.Name, strings.Join(strings.Fields(c.Detail), " "))
	}
	_ = table.Flush()

	for _, device := range r.Times {
		fmt.Fprintf(&text, "\nMedian times in ms on %s\n", device.Placement)
		table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', tabwriter.AlignRight)
		_, _ = fmt.Fprintln(table, "Streams\tStep\tIts sampling\tImport a block\tExport an answer\tof tokens\t")
		for _, t := range device.Streams {
			_, _ = fmt.Fprintf(table, "%d\t%.2f\t%.3f\t%.2f\t%.2f\t%d\t\n", t.Streams, t.Step, t.Sampling, t.Import, t.Export, t.AnswerTokens)
		}
		_ = table.Flush()
	}
	verdict := "All that applies here passed"
	if !r.Passed {
		verdict = "Some checks failed"
	}
	fmt.Fprintf(&text, "\n%s, in %.0f s.\n", verdict, r.Seconds)
	_, err := io.WriteString(out, plaintext.Printable(text.String()))
	return err
}
