// Package policy holds the terms that all of Baton's decisions share: request classes, their objectives and a fleet's size.
// It also has the rate limit and the diagnosis of slow first tokens.
//
// The larger decisions are in the packages below it: route, sched, cost, retry and autoscale. No policy package
// reads a clock, starts a goroutine or does I/O.
package policy
