package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/baton/baton/benchmarks/internal/spread"
	batonv1 "github.com/baton/baton/proto/baton/v1"
)

const (
	// speculationOutput is about the length of the text that each edit prompt leaves to be copied.
	speculationOutput = 112
	speculationRounds = 2
	// leastCopied is the share of an answer that must come from its prompt for the task to count as copying.
	leastCopied = 0.8
	// neverBelow is the least speed, as a share of that without speculation, that is acceptable on any task.
	neverBelow = 0.97
)

// task is a set of prompts of one kind. If copies is set, the answers should mostly repeat their prompts.
type task struct {
	name    string
	copies  bool
	texts   []string
	prompts [][]int32
	// replies has a series for each arm, with a reply to every prompt for each round.
	replies []series
}

// speculationTrial measures speculation on the real model. It then replays that model's answers on the sim engine, with a GPU's timing.
func speculationTrial(ctx context.Context, e *env) error {
	tasks := []*task{{name: "Copy and edit", copies: true, texts: editPrompts}, {name: "Free prose", texts: prosePrompts}}
	vocabulary, err := speculateReal(ctx, e, tasks)
	if err != nil {
		return err
	}
	return speculateSimulated(ctx, e, tasks, vocabulary)
}

func speculateReal(ctx context.Context, e *env, tasks []*task) (vocabulary int32, err error) {
	names := []string{"off", "prompt lookup"}
	flags := [][]string{e.realFlags("--speculate", "off"), e.realFlags("--speculate", "auto")}
	if e.draft != "" {
		names = append(names, "draft "+e.draft)
		flags = append(flags, e.realFlags("--speculate", "auto", "--draft-model", e.draft))
	}
	arms, err := startFleets(ctx, e.baton, flags...)
	if err != nil {
		return 0, err
	}
	defer arms.stop()
	for _, t := range tasks {
		if err := t.tokenize(ctx, arms[0]); err != nil {
			return 0, err
		}
		if err := t.run(ctx, arms, speculationRounds*e.repeats); err != nil {
			return 0, err
		}
	}
	r := newReport("speculation: %d greedy tokens; medians (quartiles) of %d pairs\n%s: %s",
		speculationOutput, len(tasks[0].replies[0]), e.model, arms[0].placements())
	for _, t := range tasks {
		r.row(t.name+": taken from the prompt", "%s", t.describeCopying())
		t.report(r, names, atLeast(neverBelow))
	}
	return arms[0].workers[0].GetVocabularySize(), r.print()
}

func speculateSimulated(ctx context.Context, e *env, tasks []*task, vocabulary int32) error {
	var replay []byte
	var recorded []series
	for _, t := range tasks {
		recorded = append(recorded, t.replies[0])
		for i, prompt := range t.prompts {
			line, err := json.Marshal(slices.Concat(prompt, t.replies[0][i].tokens))
			if err != nil {
				return err
			}
			replay = append(append(replay, line...), '\n')
		}
	}
	const profile = "version: 1\nbase: %s\nvocabulary: %d\nagreement: %g\nreplay: answers.jsonl\n"
	main, draft := filepath.Join(e.baton.Dir, "h100-8b-replay.yaml"), filepath.Join(e.baton.Dir, "h100-1b-replay.yaml")
	if err := errors.Join(
		os.WriteFile(filepath.Join(e.baton.Dir, "answers.jsonl"), replay, 0o600),
		os.WriteFile(main, fmt.Appendf(nil, profile, "h100-8b", vocabulary, 1.0), 0o600),
		os.WriteFile(draft, fmt.Appendf(nil, profile, "h100-1b", vocabulary, e.agreement), 0o600),
	); err != nil {
		return err
	}
	// The speed is 1, so that Baton's own time for a step weighs as much as it would beside a real GPU.
	flags := func(more ...string) []string { return simFlags(main, 1, 1, more...) }
	arms, err := startFleets(ctx, e.baton,
		flags("--speculate", "off"), flags("--speculate", "auto"), flags("--speculate", "auto", "--draft-model", draft))
	if err != nil {
		return err
	}
	defer arms.stop()
	r := newReport("speculation (simulated, h100-8b, speed 1): the real model's answers replayed; "+
		"the h100-1b draft's agreement of %g is assumed", e.agreement)
	for i, t := range tasks {
		host, err := measureHostLoad(ctx, func() error { return t.run(ctx, arms, speculationRounds*e.repeats) })
		if err != nil {
			return err
		}
		if equalAnswers(t.replies[0][:len(t.prompts)], recorded[i]) != len(t.prompts) {
			return errors.New("the sim engine did not replay the recorded answers")
		}
		wanted := atLeast(neverBelow)
		if t.copies {
			wanted = atLeast(1.5)
		}
		t.report(r, []string{"off", "prompt lookup", "draft h100-1b"}, wanted)
		r.row(t.name+": this machine", "%s", host.describe(1))
	}
	return r.print()
}

func (t *task) tokenize(ctx context.Context, f *fleet) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	for _, text := range t.texts {
		tokens, err := f.client.Tokenize(ctx, &batonv1.TokenizeRequest{Prompt: text})
		if err != nil {
			return err
		}
		t.prompts = append(t.prompts, tokens.GetTokenIds())
	}
	return nil
}

func (t *task) run(ctx context.Context, arms fleets, rounds int) error {
	t.replies = make([]series, len(arms))
	for pair := range rounds * len(t.prompts) {
		round, place := pair/len(t.prompts), pair%len(t.prompts)
		err := arms.visitInTurn(round+place, func(arm int, f *fleet) error {
			r, err := f.generateAlone(ctx, t.prompts[place], speculationOutput)
			t.replies[arm] = append(t.replies[arm], r)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// report compares each arm with the first.
func (t *task) report(r report, names []string, wanted goal) {
	plain := t.replies[0].each(reply.tokensPerSecond)
	r.rounds(fmt.Sprintf("%s: %s (tokens/s)", t.name, names[0]), plain)
	for arm := 1; arm < len(names); arm++ {
		var drafted, accepted int32
		for _, reply := range t.replies[arm] {
			drafted += reply.record.GetDraftedTokens()
			accepted += reply.record.GetAcceptedTokens()
		}
		rates := t.replies[arm].each(reply.tokensPerSecond)
		r.row(fmt.Sprintf("%s: %s (tokens/s)", t.name, names[arm]), "%s  %d of %d drafts accepted; %d of %d answers unchanged",
			spread.Summary(rates, 1), accepted, drafted, equalAnswers(t.replies[arm], t.replies[0]), len(rates))
		r.ratios(fmt.Sprintf("%s: %s ÷ %s", t.name, names[arm], names[0]), rates, plain, wanted)
	}
}

func equalAnswers(a, b series) (count int) {
	for i := range a {
		if slices.Equal(a[i].tokens, b[i].tokens) {
			count++
		}
	}
	return count
}

func (t *task) describeCopying() string {
	shares := make([]float64, len(t.prompts))
	for i, prompt := range t.prompts {
		shares[i] = copiedShare(prompt, t.replies[0][i].tokens)
	}
	text := fmt.Sprintf("%.2f of the answers", shares)
	if t.copies && slices.Min(shares) < leastCopied {
		text += "; THIS MODEL DOES NOT COPY THEM ALL"
	}
	return text
}

// copiedShare is the share of the answer's runs of four tokens that are also in the prompt.
func copiedShare(prompt, answer []int32) float64 {
	const run = 4
	inPrompt := map[[run]int32]bool{}
	for i := range len(prompt) - run + 1 {
		inPrompt[[run]int32(prompt[i:])] = true
	}
	copied := 0
	for i := range len(answer) - run + 1 {
		if inPrompt[[run]int32(answer[i:])] {
			copied++
		}
	}
	return float64(copied) / float64(max(1, len(answer)-run+1))
}
