package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/gateway"
)

// keyFlags say who may use a gateway, and how much.
type keyFlags struct {
	APIKey               string `name:"api-key" help:"Key that clients must send as a bearer token." placeholder:"KEY"`
	APIKeyFile           string `name:"api-key-file" help:"File of keys: one on each line, or YAML with limits for each." placeholder:"FILE"`
	OperatorKey          string `help:"Key that also opens the console, which shows all clients' requests." placeholder:"KEY"`
	KeyRequestsPerMinute int    `help:"Requests a minute for each key (default: no limit)." placeholder:"N"`
	KeyTokensPerMinute   int    `help:"Prompt and answer tokens a minute for each key (default: no limit)." placeholder:"N"`
	KeyConcurrency       int    `help:"Requests at once for each key (default: no limit)." placeholder:"N"`
}

func (f keyFlags) setKeys(c *gateway.Config) (err error) {
	if min(f.KeyRequestsPerMinute, f.KeyTokensPerMinute, f.KeyConcurrency) < 0 {
		return errors.New("a key's limit cannot be negative; 0 is no limit")
	}
	c.OpenLimits = gateway.Limits{
		RequestsPerMinute: f.KeyRequestsPerMinute,
		TokensPerMinute:   f.KeyTokensPerMinute,
		Concurrency:       f.KeyConcurrency,
	}
	if f.APIKeyFile != "" {
		c.Keys, err = settings.ReadKeys(f.APIKeyFile, c.OpenLimits)
		if err != nil {
			return fmt.Errorf("--api-key-file %s: %w", f.APIKeyFile, err)
		}
	}
	return cmp.Or(addKey(c, "--api-key", f.APIKey, false), addKey(c, "--operator-key", f.OperatorKey, true))
}

// addKey adds the key from a flag. If the key file already has that key, the file's limits for it stay.
func addKey(c *gateway.Config, flag, given string, operator bool) error {
	secret := strings.TrimSpace(given)
	i := slices.IndexFunc(c.Keys, func(k gateway.Key) bool { return k.Secret == secret })
	switch {
	case given == "":
	case secret == "":
		return fmt.Errorf("%s is only white space", flag)
	case i < 0:
		c.Keys = append(c.Keys, gateway.Key{Secret: secret, Limits: c.OpenLimits, Operator: operator})
	case operator:
		c.Keys[i].Operator = true
	}
	return nil
}
