// Package inprocess tests a gateway, a broker and workers in one process, joined by real
// NATS and gRPC, so that a test can watch and hold up every call to the real engine.
package inprocess
