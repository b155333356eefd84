// Scorecard compares Baton at its defaults with llama-server of the same build and model, on this machine.
//
//	go run ./benchmarks/trials/scorecard
//
// Every server gets the same requests from the same client. Only one is measured at a time, and each round begins with another.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/baton/baton/benchmarks/internal/servers"
	"github.com/baton/baton/services/models"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	model := flag.String("model", models.Default, "the model, as for baton --model; random:SHAPE needs no download")
	rounds := flag.Int("rounds", 4, "rounds under load; single requests differ less between servers, and get several times as many")
	only := flag.String("only", "", "run only the trials with this text in a row's name")
	colocated := flag.Bool("colocated", false,
		"run only colocated Baton and llama-server at its defaults, which allows more rounds in the time")
	flag.Parse()
	err := run(ctx, *model, max(2, *rounds), *only, *colocated)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "scorecard:", err)
		os.Exit(1)
	}
}

// trial is what one server does in one round. Its measure returns a time for each of its rows.
type trial struct {
	rows    []string
	measure func(context.Context, *client) ([]time.Duration, error)
	// weight multiplies the number of rounds.
	weight int
}

// tokenAfterLongPrompt names a row that is left out of the main table, and shown only in the table for colocated Baton.
const tokenAfterLongPrompt = "One request: a token, after 1,024"

var trials = []trial{
	{[]string{"One request: TTFT for 1,024 tokens", tokenAfterLongPrompt}, alone(longPrompt), 3},
	{[]string{"One request: TTFT for 32 tokens", "One request: a token"}, alone(chatPrompt), 6},
	{[]string{"Eight chats of 32 + 128 tokens at once, in all"}, together(8, chatPrompt, 128), 1},
	{[]string{"Four prompts of 768 at once, in all"}, together(4, 768, 1), 1},
	{[]string{"Two chats while 1,024-token prompts arrive: worst gap", "Those prompts' TTFT"}, underLoad, 1},
}

func run(ctx context.Context, model string, rounds int, only string, colocated bool) error {
	chosen := slices.DeleteFunc(slices.Clone(trials), func(t trial) bool { return !strings.Contains(strings.Join(t.rows, "\n"), only) })
	if len(chosen) == 0 {
		return fmt.Errorf("no row has %q in its name", only)
	}
	baton, err := servers.Build(ctx)
	if err != nil {
		return err
	}
	defer baton.Remove()
	setup, err := prepare(ctx, baton, model)
	if err != nil {
		return err
	}
	card := scorecard{setup: setup.describe(model)}
	var clients []*client
	arms := setup.arms()
	if colocated {
		arms = arms[:batonArm]
	}
	for _, a := range arms {
		c, err := startArm(ctx, a)
		if err != nil {
			return err
		}
		defer c.stop()
		clients = append(clients, c)
		card.arms = append(card.arms, a.name)
	}
	for _, t := range chosen {
		rows, err := t.run(ctx, clients, rounds*t.weight)
		if err != nil {
			return err
		}
		card.rows = append(card.rows, rows...)
		// A run that is cut short then still leaves its figures so far.
		fmt.Fprintln(os.Stderr, scorecard{arms: card.arms, rows: rows})
	}
	_, err = fmt.Print(card)
	return err
}

func (t trial) run(ctx context.Context, clients []*client, rounds int) ([]row, error) {
	fmt.Fprintf(os.Stderr, "%s: %d rounds\n", t.rows[0], rounds)
	rows := make([]row, len(t.rows))
	for i, name := range t.rows {
		rows[i] = row{name: name, milliseconds: make([][]float64, len(clients))}
	}
	for round := range rounds {
		for turn := range clients {
			arm := (turn + round) % len(clients)
			time.Sleep(settleTime)
			times, err := t.measure(ctx, clients[arm])
			if err != nil {
				return nil, fmt.Errorf("%s on %s: %w", t.rows[0], clients[arm].name, err)
			}
			for i, took := range times {
				rows[i].milliseconds[arm] = append(rows[i].milliseconds[arm], took.Seconds()*1000)
			}
		}
	}
	return rows, nil
}
