package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/baton/baton/cmd/baton/internal/settings"
	"github.com/baton/baton/gateway"
)

// keyFlags say who may use a gateway, and how much.
type keyFlags struct {
	APIKey               []string `name:"api-key" help:"Key that clients must send as a bearer token." sep:"none" placeholder:"KEY"`
	APIKeyFile           []string `name:"api-key-file" help:"@api-key-file" sep:"none" placeholder:"FILE"`
	OperatorKey          []string `help:"Key that also opens the console, which shows all clients' requests." sep:"none" placeholder:"KEY"`
	KeyRequestsPerMinute int      `help:"Requests a minute for each key (default: no limit)." placeholder:"N"`
	KeyTokensPerMinute   int      `help:"Prompt and answer tokens a minute for each key (default: no limit)." placeholder:"N"`
	KeyConcurrency       int      `help:"Requests at once for each key (default: no limit)." placeholder:"N"`
}

func (f keyFlags) setKeys(c *gateway.Config) (err error) {
	if min(f.KeyRequestsPerMinute, f.KeyTokensPerMinute, f.KeyConcurrency) < 0 {
		return errors.New("a key's limit cannot be negative; 0 is no limit")
	}
	c.OpenLimits = f.limits()
	c.Keys, err = f.readKeys()
	return err
}

func (f keyFlags) limits() gateway.Limits {
	return gateway.Limits{RequestsPerMinute: f.KeyRequestsPerMinute, TokensPerMinute: f.KeyTokensPerMinute, Concurrency: f.KeyConcurrency}
}

// readKeys returns the keys of all the files, and then those of the flags.
func (f keyFlags) readKeys() (keys []gateway.Key, err error) {
	fileOf := map[string]string{}
	for _, path := range slices.DeleteFunc(slices.Clone(f.APIKeyFile), isUnset) {
		inFile, err := settings.ReadKeys(path, f.limits())
		if err != nil {
			return nil, fmt.Errorf("--api-key-file %s: %w", path, err)
		}
		for _, key := range inFile {
			if earlier, repeated := fileOf[key.Secret]; !repeated {
				fileOf[key.Secret] = path
				keys = append(keys, key)
			} else if earlier != path {
				return nil, fmt.Errorf("--api-key-file %s: one of its keys is in %s too", path, earlier)
			}
		}
	}
	keys, err = f.addKeys(keys, "--api-key", f.APIKey, false)
	if err != nil {
		return nil, err
	}
	return f.addKeys(keys, "--operator-key", f.OperatorKey, true)
}

// isUnset is for an environment variable that is set to nothing. An empty value from anywhere else has been refused.
func isUnset(value string) bool { return value == "" }

// addKeys adds the keys from a flag. If a file already has one of them, the file's settings for it stay.
func (f keyFlags) addKeys(keys []gateway.Key, flag string, given []string, operator bool) ([]gateway.Key, error) {
	for _, value := range given {
		secret := strings.TrimSpace(value)
		i := slices.IndexFunc(keys, func(k gateway.Key) bool { return k.Secret == secret })
		switch {
		case isUnset(value):
		case secret == "":
			return nil, fmt.Errorf("%s is only white space", flag)
		case i < 0:
			keys = append(keys, gateway.Key{Secret: secret, Limits: f.limits(), Operator: operator})
		case operator:
			keys[i].Operator = true
		}
	}
	return keys, nil
}
