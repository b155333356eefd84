// Package policy holds the terms that all of Baton's decisions share: request classes and their objectives.
// The decisions are in the packages below it. None of them reads a clock, starts a goroutine or does I/O.
package policy
