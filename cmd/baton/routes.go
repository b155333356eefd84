package main

import (
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/baton/baton/gateway"
)

// routeFlags map the model name in a request to what serves it: aliases first, and fallbacks if the model cannot answer.
type routeFlags struct {
	Alias       []string `help:"Another name for a model." placeholder:"NAME=MODEL"`
	Fallback    []string `help:"@fallback" placeholder:"MODEL=TARGET"`
	FallbackKey []string `help:"API key of a fallback URL's host." placeholder:"HOST=KEY"`
}

// cutPair splits NAME=VALUE. It refuses a bare URL whose query holds an equals sign.
func cutPair(pair string) (left, right string, ok bool) {
	left, right, _ = strings.Cut(pair, "=")
	left, right = strings.TrimSpace(left), strings.TrimSpace(right)
	return left, right, left != "" && right != "" && !strings.Contains(left, "://")
}

func (f routeFlags) setAliases(c *gateway.Config) error {
	c.Aliases = map[string]string{}
	for _, pair := range f.Alias {
		name, model, ok := cutPair(pair)
		if !ok {
			return fmt.Errorf("--alias takes NAME=MODEL, not %q", pair)
		}
		if c.Aliases[name] != "" {
			return fmt.Errorf("--alias gives %s twice", name)
		}
		c.Aliases[name] = model
	}
	for name, model := range c.Aliases {
		if c.Aliases[model] != "" {
			return fmt.Errorf("--alias %s must name a model, and %s is an alias", name, model)
		}
	}
	return nil
}

// setFallbacks repeats no value in an error, since a key or a URL may be secret.
func (f routeFlags) setFallbacks(c *gateway.Config) error {
	for i, pair := range f.Fallback {
		model, target, ok := cutPair(pair)
		if !ok {
			return fmt.Errorf("--fallback takes MODEL=TARGET, such as *=https://api.openai.com/v1#gpt-4o-mini; "+
				"number %d is not of that form", i+1)
		}
		fallback := gateway.Fallback{For: model, Model: target}
		if strings.Contains(target, "://") {
			base, err := url.Parse(target)
			if err != nil || base.Host == "" || base.Scheme != "http" && base.Scheme != "https" {
				return fmt.Errorf("--fallback for %s has no valid http or https URL", model)
			}
			fallback.Model = base.Fragment
			base.Fragment = ""
			fallback.URL = base
		}
		c.Fallbacks = append(c.Fallbacks, fallback)
	}
	for _, pair := range f.FallbackKey {
		host, key, _ := cutPair(pair)
		used := false
		for i, fallback := range c.Fallbacks {
			if fallback.URL != nil && strings.EqualFold(fallback.URL.Host, host) {
				c.Fallbacks[i].Key = key
				used = key != ""
			}
		}
		if !used {
			return errors.New("--fallback-key takes HOST=KEY, with the host and any port as in a --fallback URL")
		}
	}
	return nil
}

// checkTargets refuses an alias or a fallback that leads to no model. Only `up` knows all of its models in advance.
func checkTargets(c gateway.Config) error {
	names := slices.Collect(maps.Values(c.Aliases))
	for _, fallback := range c.Fallbacks {
		if fallback.URL == nil && c.Aliases[fallback.Model] == "" {
			names = append(names, fallback.Model)
		}
	}
	for _, name := range names {
		if !slices.Contains(c.Expected, name) {
			return fmt.Errorf("an alias or a fallback leads to %q, but the models are: %s", name, strings.Join(c.Expected, ", "))
		}
	}
	return nil
}
