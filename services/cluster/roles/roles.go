// Package roles names the roles that workers announce.
package roles

// The roles.
const (
	Prefill = "prefill"
	Decode  = "decode"
)
