package doctor

import (
	"context"
	"encoding/csv"
	"errors"
	"fmt"
	"math"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/host/gpu"
	"github.com/baton/baton/services/models/llamalib"
	"github.com/baton/baton/workers/engine/llamacpp"
)

const mebibyte, megahertz = 1 << 20, 1e6

// reading is a value that both Baton and nvidia-smi take from NVML.
type reading struct {
	query string
	ours  func(*batonv1.GPU) *float64
	// unit is nvidia-smi's unit, expressed in Baton's. The two values may differ by slack, which is in nvidia-smi's unit,
	// plus share times the larger value.
	unit, slack, share float64
}

// The readings that can change between Baton's query and nvidia-smi's have wide margins, which still catch a wrong unit.
var readings = []reading{
	{"memory.total", func(g *batonv1.GPU) *float64 { return g.MemoryTotalBytes }, mebibyte, 1, 0.02},
	// NVML counts the driver's reserved memory as used, and nvidia-smi does not.
	{"memory.used", func(g *batonv1.GPU) *float64 { return g.MemoryUsedBytes }, mebibyte, 1536, 0.25},
	{"enforced.power.limit", func(g *batonv1.GPU) *float64 { return g.PowerLimitWatts }, 1, 1, 0},
	{"power.draw", func(g *batonv1.GPU) *float64 { return g.PowerWatts }, 1, 10, 0.8},
	{"temperature.gpu", func(g *batonv1.GPU) *float64 { return g.TemperatureCelsius }, 1, 10, 0},
	{"clocks.max.sm", func(g *batonv1.GPU) *float64 { return g.MaxSmClockHertz }, megahertz, 1, 0},
}

func checkNVML(ctx context.Context, r *Report, machine llamalib.Host, engineGPUs []llamacpp.GPU) {
	const name = "NVML"
	_, lookErr := exec.LookPath("nvidia-smi")
	hasSMI := lookErr == nil
	ours, err := readNVML(ctx, "all")
	switch {
	case errors.Is(err, gpu.ErrUnavailable) && !hasSMI && machine.GPUVendor != "NVIDIA":
		r.add(name, skip, "there is no NVIDIA driver")
		return
	case err != nil:
		r.add(name, fail, "%v", err)
		return
	}
	theirs, err := readSMI(ctx)
	if err != nil {
		r.add(name, fail, "cannot compare with nvidia-smi: %v", err)
		return
	}
	differences := compareReadings(ours, theirs)
	for _, g := range engineGPUs {
		if g.Backend != "CUDA" {
			continue
		}
		if _, err := readNVML(ctx, g.BusID); err != nil {
			differences = append(differences, fmt.Sprintf("the engine's %s is not found by its bus id: %v", g.Name, err))
		}
	}
	if len(differences) > 0 {
		r.add(name, fail, "%s", strings.Join(differences, "; "))
		return
	}
	r.add(name, pass, "memory, power, temperature and clocks of %d GPUs agree with nvidia-smi", len(ours))
}

// readNVML reads devices once, as a worker does.
func readNVML(ctx context.Context, id string) ([]*batonv1.GPU, error) {
	monitor, err := gpu.Open([]string{id})
	if err != nil {
		return nil, err
	}
	gpus, fault := monitor.State()
	// Only Run closes NVML. With a cancelled context it does so at once.
	ended, end := context.WithCancel(ctx)
	end()
	monitor.Run(ended, func() {})
	if fault != "" {
		return nil, errors.New(fault)
	}
	return gpus, nil
}

// readSMI returns a row for each GPU: its UUID, and then the readings.
func readSMI(ctx context.Context) ([][]string, error) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	queries := []string{"uuid"}
	for _, r := range readings {
		queries = append(queries, r.query)
	}
	smi := exec.CommandContext(ctx, "nvidia-smi", "--query-gpu="+strings.Join(queries, ","), "--format=csv,noheader,nounits")
	output, err := smi.Output()
	if err != nil {
		return nil, fmt.Errorf("%w %.200s", err, output)
	}
	table := csv.NewReader(strings.NewReader(string(output)))
	table.TrimLeadingSpace = true
	table.FieldsPerRecord = len(queries)
	return table.ReadAll()
}

func compareReadings(ours []*batonv1.GPU, theirs [][]string) (differences []string) {
	if len(ours) != len(theirs) {
		differences = append(differences, fmt.Sprintf("Baton sees %d GPUs, and nvidia-smi %d", len(ours), len(theirs)))
	}
	for _, row := range theirs {
		at := slices.IndexFunc(ours, func(g *batonv1.GPU) bool { return g.GetUuid() == row[0] })
		if at < 0 {
			differences = append(differences, "Baton does not see "+row[0])
			continue
		}
		for i, r := range readings {
			want, err := strconv.ParseFloat(row[1+i], 64)
			if err != nil {
				// nvidia-smi writes [N/A] where the GPU has no such sensor.
				continue
			}
			value := r.ours(ours[at])
			if value == nil {
				differences = append(differences, fmt.Sprintf("%s of %s is missing, and %g in nvidia-smi", r.query, row[0], want))
			} else if got := *value / r.unit; math.Abs(got-want) > r.slack+r.share*max(got, want) {
				differences = append(differences, fmt.Sprintf("%s of %s is %g, and %g in nvidia-smi", r.query, row[0], got, want))
			}
		}
	}
	return differences
}
