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
	"strings"
	"syscall"
	"text/tabwriter"
	"time"

	"github.com/baton/baton/benchmarks/internal/servers"
	"github.com/baton/baton/benchmarks/internal/spread"
	"github.com/baton/baton/services/models"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	model := flag.String("model", models.Default, "the model, as for baton --model")
	repeats := flag.Int("repeats", 5, "rounds under load; the idle comparisons are closer, and take several times as many")
	only := flag.String("only", "", "run only the trials with this text in a figure's name")
	flag.Parse()
	err := run(ctx, *model, max(1, *repeats), *only)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "llamaserver:", err)
		os.Exit(1)
	}
}

// trial is one round's work, which gives a value for each figure.
type trial struct {
	figures []string
	measure func(context.Context, *server) ([]float64, error)
	rounds  int // for each repeat
}

// contest is Baton in one set-up against llama-server in one or more.
type contest struct {
	baton []string
	peers [][]string
	trial
}

func contests() (all []contest) {
	cores := strconv.Itoa(runtime.NumCPU())
	for _, threads := range slices.Compact([]string{"1", cores}) {
		for _, idle := range []trial{
			{[]string{"Idle TTFT, 1,024 tokens (ms)", "One stream after it (tokens/s)"}, alone(longPrompt), 4},
			{[]string{"Idle TTFT, 32 tokens (ms)", "One stream after it (tokens/s)"}, alone(chatPrompt), 36},
		} {
			// These measure what the split itself costs. Prompt lookup would guess every token of their output.
			baton := []string{"--prefill-threads", threads, "--decode-threads", threads, "--split", "always", "--kv-type", "f16", "--speculate", "off"}
			all = append(all, contest{baton, [][]string{{"-t", threads}}, idle})
		}
	}
	return append(all, contest{nil, [][]string{{"-t", cores}, {"-t", cores, "-b", "128", "-ub", "128"}}, trial{
		[]string{"Worst gap of two chats under load (ms)", "Their median gap (ms)", "Long prompts' median TTFT (ms)"}, underLoad, 1,
	}})
}

func run(ctx context.Context, model string, repeats int, only string) error {
	baton, err := servers.Build(ctx)
	if err != nil {
		return err
	}
	defer baton.Remove()
	tools, err := findTools(ctx, baton, model)
	if err != nil {
		return err
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "Median (quartiles)\tllama-server's flags\tRounds\tBaton\tllama-server\tRatio within a round")
	for _, c := range contests() {
		if !strings.Contains(strings.Join(c.figures, "\n"), only) {
			continue
		}
		rounds, err := c.hold(ctx, tools, repeats*c.rounds)
		if err != nil {
			return err
		}
		for f, figure := range c.figures {
			for p, flags := range c.peers {
				var ours, theirs []float64
				for _, r := range rounds {
					ours, theirs = append(ours, r[0][f]), append(theirs, r[p+1][f])
				}
				_, _ = fmt.Fprintf(table, "%s\t%s\t%d\t%s\t%s\t%s\n", figure, strings.Join(flags, " "), len(rounds),
					spread.Summary(ours, 1), spread.Summary(theirs, 1), spread.Summary(spread.Ratios(ours, theirs), 3))
			}
		}
	}
	return table.Flush()
}

// round holds each figure's value by server, Baton first.
type round [][]float64

// hold has one server work at a time.
func (c contest) hold(ctx context.Context, tools tools, count int) ([]round, error) {
	commands := []servers.Command{tools.baton(c.baton)}
	for _, flags := range c.peers {
		commands = append(commands, tools.llamaServer(flags))
	}
	running := make([]*server, len(commands))
	for i, command := range commands {
		var err error
		if running[i], err = start(ctx, command); err != nil {
			return nil, err
		}
		defer running[i].Stop()
	}
	fmt.Fprintf(os.Stderr, "%s: %d rounds against llama-server %s\n", c.figures[0], count, c.peers)
	rounds := make([]round, count)
	for r := range rounds {
		rounds[r] = make(round, len(running))
		for turn := range running {
			i := (turn + r) % len(running)
			time.Sleep(settle)
			var err error
			if rounds[r][i], err = c.measure(ctx, running[i]); err != nil {
				return nil, fmt.Errorf("%s on %s: %w", c.figures[0], commands[i].Name, err)
			}
		}
	}
	return rounds, nil
}
