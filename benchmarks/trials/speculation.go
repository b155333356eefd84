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
	// speculationOutput is about what is left of each text to copy.
	speculationOutput = 112
	speculationRounds = 2
	// leastCopied is the share of an answer that must come from its prompt for the task to count as copying.
	leastCopied = 0.8
	neverBelow  = 0.97
)

// task is prompts of one kind.
type task struct {
	name    string
	copies  bool
	texts   []string
	prompts [][]int32
	// replies are by arm, and go through the prompts once in each round.
	replies []series
}

// speculation runs the real model, and then the tokens that it gave under a GPU's timing.
func (b *bench) speculation(ctx context.Context) error {
	tasks := []*task{{name: "Copy and edit", copies: true, texts: editPrompts}, {name: "Free prose", texts: prosePrompts}}
	vocabulary, err := b.speculateReal(ctx, tasks)
	if err != nil {
		return err
	}
	return b.speculateSimulated(ctx, tasks, vocabulary)
}

func (b *bench) speculateReal(ctx context.Context, tasks []*task) (vocabulary int32, err error) {
	names := []string{"off", "prompt lookup"}
	flags := [][]string{b.realFlags("--speculate", "off"), b.realFlags("--speculate", "auto")}
	if b.draft != "" {
		names, flags = append(names, "draft "+b.draft), append(flags, b.realFlags("--speculate", "auto", "--draft-model", b.draft))
	}
	arms, err := b.upEach(ctx, flags...)
	if err != nil {
		return 0, err
	}
	defer arms.stop()
	for _, t := range tasks {
		if err := t.tokenize(ctx, arms[0]); err != nil {
			return 0, err
		}
		if err := t.run(ctx, arms, speculationRounds*b.repeats); err != nil {
			return 0, err
		}
	}
	r := newReport("speculation: %d greedy tokens; medians (quartiles) of %d pairs\n%s: %s",
		speculationOutput, len(tasks[0].replies[0]), b.model, arms[0].placements())
	for _, t := range tasks {
		r.row(t.name+": taken from the prompt", "%s", t.describeCopying())
		t.report(r, names, atLeast(neverBelow))
	}
	return arms[0].workers[0].GetVocabularySize(), r.print()
}

func (b *bench) speculateSimulated(ctx context.Context, tasks []*task, vocabulary int32) error {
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
	main, draft := filepath.Join(b.baton.Dir, "h100-8b-replay.yaml"), filepath.Join(b.baton.Dir, "h100-1b-replay.yaml")
	if err := errors.Join(
		os.WriteFile(filepath.Join(b.baton.Dir, "answers.jsonl"), replay, 0o600),
		os.WriteFile(main, fmt.Appendf(nil, profile, "h100-8b", vocabulary, 1.0), 0o600),
		os.WriteFile(draft, fmt.Appendf(nil, profile, "h100-1b", vocabulary, b.agreement), 0o600),
	); err != nil {
		return err
	}
	// At speed 1, Baton's own time for a step weighs as it would beside a GPU.
	flags := func(more ...string) []string { return simFlags(main, 1, 1, more...) }
	arms, err := b.upEach(ctx, flags("--speculate", "off"), flags("--speculate", "auto"), flags("--speculate", "auto", "--draft-model", draft))
	if err != nil {
		return err
	}
	defer arms.stop()
	r := newReport("speculation (simulated, h100-8b, speed 1): the real model's answers replayed; the h100-1b draft's agreement of %g is assumed", b.agreement)
	for i, t := range tasks {
		strain, err := watch(ctx, func() error { return t.run(ctx, arms, speculationRounds*b.repeats) })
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
		r.row(t.name+": this machine", "%s", strain.describe(1))
	}
	return r.print()
}

func (t *task) tokenize(ctx context.Context, f *fleet) error {
	ctx, cancel := context.WithTimeout(ctx, requestLimit)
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
		err := arms.inTurn(round+place, func(arm int, f *fleet) error {
			r, err := f.alone(ctx, t.prompts[place], speculationOutput)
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
func (t *task) report(r report, names []string, wanted target) {
	plain := t.replies[0].each(reply.tokensPerSecond)
	r.rounds(fmt.Sprintf("%s: %s (tokens/s)", t.name, names[0]), plain)
	for arm := 1; arm < len(names); arm++ {
		var drafted, accepted int32
		for _, reply := range t.replies[arm] {
			drafted, accepted = drafted+reply.record.GetDraftedTokens(), accepted+reply.record.GetAcceptedTokens()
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
