package jsonbody

import (
	"cmp"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// CacheControl is a cache breakpoint in Anthropic's form.
type CacheControl struct {
	Type string `json:"type"`
	TTL  string `json:"ttl,omitzero"`
}

// Proto returns nil for a nil breakpoint.
func (c *CacheControl) Proto() *batonv1.CacheControl {
	if c == nil {
		return nil
	}
	return &batonv1.CacheControl{Ttl: c.TTL}
}

// Breakpoint is a cache breakpoint in OpenAI's form. A request's prompt_cache_options has the same fields.
type Breakpoint struct {
	// Mode is "explicit" on a part. On a request, it is "implicit" if the whole prompt is to be kept, which is the default.
	Mode string `json:"mode,omitzero"`
	TTL  string `json:"ttl,omitzero"`
}

// Proto converts a breakpoint, which takes the ttl of the request's options unless it has its own.
func (b *Breakpoint) Proto(options *Breakpoint) *batonv1.CacheControl {
	if b == nil {
		return nil
	}
	const defaultTTL = "30m"
	return &batonv1.CacheControl{Ttl: cmp.Or(b.TTL, cmp.Or(options, b).TTL, defaultTTL), OpenaiForm: true}
}

// Caching has a request's own fields for the prefix cache, which every front end takes.
type Caching struct {
	PromptCacheKey       string        `json:"prompt_cache_key,omitzero"`
	PromptCacheRetention string        `json:"prompt_cache_retention,omitzero"`
	CacheControl         *CacheControl `json:"cache_control,omitzero"`
	PromptCacheOptions   *Breakpoint   `json:"prompt_cache_options,omitzero"`
	CacheSalt            string        `json:"cache_salt,omitzero"`
}

// Hints converts the fields.
func (c Caching) Hints() *batonv1.CacheHints {
	hints := &batonv1.CacheHints{
		PromptCacheKey: c.PromptCacheKey, PromptCacheRetention: c.PromptCacheRetention,
		CacheControl: c.CacheControl.Proto(), CacheSalt: c.CacheSalt,
	}
	if options := c.PromptCacheOptions; options != nil && options.Mode != "explicit" {
		hints.CacheControl = cmp.Or(hints.GetCacheControl(), options.Proto(nil))
	}
	return hints
}
