// Llamaserver measures Baton beside llama-server of the same build and model, on this machine.
//
//	go run ./benchmarks/llamaserver
//
// Both get the same requests from the same client, in alternating order.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"text/tabwriter"

	"github.com/baton/baton/services/models"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	model := flag.String("model", models.Default, "the model, as for baton --model")
	repeats := flag.Int("repeats", 5, "rounds of each comparison")
	flag.Parse()
	err := run(ctx, *model, max(1, *repeats))
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "llamaserver:", err)
		os.Exit(1)
	}
}

// figure is one measured quantity.
type figure struct {
	name    string
	measure func(context.Context, *server) (float64, error)
}

// contest is Baton in one set-up against llama-server in one or more.
type contest struct {
	baton   []string
	peers   [][]string
	figures []figure
}

func contests() []contest {
	idle := []figure{
		{"Idle TTFT, 1,024 tokens (ms)", idleTTFT},
		{"One stream, 32-token prompt (tokens/s)", streamRate(32, 128)},
		{"One stream, 1,024-token prompt (tokens/s)", streamRate(longPrompt, 48)},
	}
	threads := func(n string) []string { return []string{"--prefill-threads", n, "--decode-threads", n} }
	all := strconv.Itoa(runtime.NumCPU())
	return []contest{
		{threads("1"), [][]string{{"-t", "1"}}, idle},
		{threads(all), [][]string{{"-t", all}}, idle},
		{nil, [][]string{{"-t", all}, {"-t", all, "-b", "128", "-ub", "128"}}, []figure{
			{"Worst gap of two chats under long prompts (ms)", underLoad(func(l load) float64 { return l.gaps.GetMax() })},
			{"Median gap in that run (ms)", lastLoad(func(l load) float64 { return l.gaps.GetP50() })},
			{"Long prompts' median TTFT in that run (ms)", lastLoad(func(l load) float64 { return l.ttft.GetP50() })},
		}},
	}
}

func run(ctx context.Context, model string, repeats int) error {
	tools, err := setUp(ctx, model)
	if err != nil {
		return err
	}
	defer tools.remove()
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintf(table, "Median (range) of %d\tllama-server's flags\tBaton\tllama-server\tRatio\n", repeats)
	for _, c := range contests() {
		samples, err := c.hold(ctx, tools, repeats)
		if err != nil {
			return err
		}
		for f, fig := range c.figures {
			for p, flags := range c.peers {
				ours, theirs := samples[0][f], samples[p+1][f]
				_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%.3f\n", fig.name, flags, summary(ours), summary(theirs), median(ours)/median(theirs))
			}
		}
	}
	return table.Flush()
}

// hold returns the samples by server, Baton first, and by figure. Only one server works at a time.
func (c contest) hold(ctx context.Context, tools tools, repeats int) ([][][]float64, error) {
	commands := []command{tools.baton(c.baton)}
	for _, flags := range c.peers {
		commands = append(commands, tools.llamaServer(flags))
	}
	servers := make([]*server, len(commands))
	samples := make([][][]float64, len(commands))
	for i, command := range commands {
		var err error
		if servers[i], err = start(ctx, command); err != nil {
			return nil, err
		}
		defer servers[i].stop()
		samples[i] = make([][]float64, len(c.figures))
	}
	for round := range repeats {
		fmt.Fprintf(os.Stderr, "Round %d of %d against llama-server %s\n", round+1, repeats, c.peers)
		for f, fig := range c.figures {
			for turn := range servers {
				i := (turn + round) % len(servers)
				value, err := fig.measure(ctx, servers[i])
				if err != nil {
					return nil, fmt.Errorf("%s on %s: %w", fig.name, commands[i].name, err)
				}
				samples[i][f] = append(samples[i][f], value)
			}
		}
	}
	return samples, nil
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}

func summary(values []float64) string {
	return fmt.Sprintf("%.1f (%.1f-%.1f)", median(values), slices.Min(values), slices.Max(values))
}
