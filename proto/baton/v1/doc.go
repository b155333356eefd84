// Package batonv1 is the generated code for Baton's protocols.
//
// Clients use [InferenceServiceClient] and its messages. The worker, KV and bus
// messages travel between Baton's own processes.
package batonv1
