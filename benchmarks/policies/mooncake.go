package main

import (
	"bufio"
	"bytes"
	"container/list"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
)

// hashTokens is how many tokens each of a trace's hash ids stands for.
const hashTokens = 512

// traced is one line of a Mooncake trace.
type traced struct {
	Milliseconds float64 `json:"timestamp"`
	Input        int     `json:"input_length"`
	Output       int     `json:"output_length"`
	Hashes       []int   `json:"hash_ids"`
}

// readTrace reads the first so many requests, or all for 0.
func readTrace(path string, most int) (trace []traced, err error) {
	const advice = "give a trace of github.com/kvcache-ai/Mooncake with -trace FILE, or choose other trials with -only"
	if path == "" {
		return nil, errors.New("the trace trial has no trace; " + advice)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("%w; %s", err, advice)
	}
	defer func() { _ = file.Close() }()
	lines := bufio.NewScanner(file)
	for number := 1; (most == 0 || len(trace) < most) && lines.Scan(); number++ {
		line := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\ufeff")))
		if len(line) == 0 {
			continue
		}
		var t traced
		switch err = json.Unmarshal(line, &t); {
		case err != nil:
		case t.Input < 1 || t.Output < 1:
			err = errors.New("input_length and output_length must be at least 1")
		case len(t.Hashes) != (t.Input-1)/hashTokens+1:
			err = fmt.Errorf("%d hash_ids do not stand for %d tokens, at %d each", len(t.Hashes), t.Input, hashTokens)
		case len(trace) > 0 && t.Milliseconds < trace[len(trace)-1].Milliseconds:
			err = errors.New("the timestamp goes back; sort the trace")
		}
		if err != nil {
			return nil, fmt.Errorf("line %d of %s: %w", number, path, err)
		}
		trace = append(trace, t)
	}
	if err := lines.Err(); err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	if len(trace) == 0 {
		return nil, fmt.Errorf("%s has no requests; %s", path, advice)
	}
	return trace, nil
}

// prompt has equal tokens where the trace has equal hash ids.
func (t traced) prompt() []int32 {
	tokens := make([]int32, t.Input)
	for i, hash := range t.Hashes {
		fillBytes(seeded(hash, hash), tokens[i*hashTokens:][:t.tokensOf(i)])
	}
	return tokens
}

func (t traced) tokensOf(block int) int { return min(hashTokens, t.Input-block*hashTokens) }

// idealHits counts the prompt tokens found in one LRU cache that all workers share, that holds only
// prompts, and that has each from the moment it arrives.
func idealHits(trace []traced, capacity int) (hits int) {
	type block struct{ hash, tokens int }
	order, held, used := list.New(), map[int]*list.Element{}, 0
	for _, t := range trace {
		for i := 0; i < len(t.Hashes) && held[t.Hashes[i]] != nil; i++ {
			hits += t.tokensOf(i)
		}
		// Backwards, so that a block outlives those that continue it.
		for i, hash := range slices.Backward(t.Hashes) {
			if held[hash] == nil {
				held[hash], used = order.PushFront(block{hash, t.tokensOf(i)}), used+t.tokensOf(i)
			}
			order.MoveToFront(held[hash])
		}
		for used > capacity {
			oldest, _ := order.Remove(order.Back()).(block)
			delete(held, oldest.hash)
			used -= oldest.tokens
		}
	}
	return hits
}
