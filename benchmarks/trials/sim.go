package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/baton/baton/kvtransfer"
)

const (
	// simTokenBytes shrinks each token's KV, so that a simulated GPU fleet fits one small machine's memory and time.
	simTokenBytes = 16
	// simBlockBytes is the size of one of the sim engine's blocks, including its header.
	simBlockBytes = kvtransfer.BlockTokens*simTokenBytes + 24

	// These are the interactive class's objectives, in simulated time.
	ttftObjective = time.Second
	itlObjective  = 100 * time.Millisecond
)

// simFlags are those of a fleet on the sim engine, with so many workers of each role. The speed shortens steps and objectives alike.
func simFlags(profile string, speed float64, workers int, more ...string) []string {
	return append([]string{
		"--engine", "sim", "--sim-profile", profile, "--sim-speed", fmt.Sprint(speed), "--sim-token-bytes", strconv.Itoa(simTokenBytes),
		"--prefill", strconv.Itoa(workers), "--decode", strconv.Itoa(workers),
		"--interactive-ttft", scale(ttftObjective, 1/speed).String(), "--interactive-itl", scale(itlObjective, 1/speed).String(),
	}, more...)
}

// simStoreBytes returns the --kv-store that holds so many tokens.
func simStoreBytes(tokens int) string {
	return strconv.Itoa(tokens / kvtransfer.BlockTokens * simBlockBytes)
}

// instantFlags are those of a simulated fleet whose engine takes no time, so that all its time is Baton's own.
func instantFlags(workers int, more ...string) []string {
	return simFlags("instant", 1, workers, append([]string{"--speculate", "off"}, more...)...)
}

// writePacedProfile writes a sim profile in which every step takes the same time, whatever its size, and returns its path.
func writePacedProfile(dir string, step time.Duration) (string, error) {
	const profile = "version: 1\nbase: instant\ndecode: {call_seconds: %g, slots: 4096, kv_tokens: 8000000, batch: 32768}\n"
	path := filepath.Join(dir, "paced.yaml")
	return path, os.WriteFile(path, fmt.Appendf(nil, profile, step.Seconds()), 0o600)
}

func scale(d time.Duration, by float64) time.Duration { return time.Duration(float64(d) * by) }
