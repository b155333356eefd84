// Package e2e tests the built binary as its users run it, and the rules that hold for the whole module.
package e2e
