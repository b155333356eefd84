// Package sim is an engine without weights: a timing model for load tests and what-if runs.
//
// A [Profile] says how long each call takes and how large the KV is. The logits are a pseudo-random function of all tokens
// that a slot holds, and exported KV carries those tokens, so a fault in a KV transfer changes the output.
package sim

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"

	"github.com/baton/baton/kvtransfer"
	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/workers/engine"
)

const (
	minSpeed, maxSpeed = 1e-3, 1e6
	// defaultTokenBytes is small, because the true KV of a few GPUs would fill a laptop's memory and keep its cores busy copying.
	defaultTokenBytes = 16
)

// Config says what to simulate. A zero value takes a default from the profile.
type Config struct {
	Profile Profile
	// Prefill selects the profile's prefill role instead of its decode role.
	Prefill bool

	// Context is the size of the KV cache in tokens, which all sequences share.
	Context int
	// Slots is the most sequences at once.
	Slots int
	// Batch is the most tokens in one call.
	Batch int
	// KVType is "f16" or "q8_0". Both "auto" and "" mean f16.
	KVType string

	// Speed divides the profile's times: at 2, every call takes half as long.
	Speed float64
	// TokenBytes is the exported size of one token in f16, by default 16. The times of exports and imports follow the profile's size.
	TokenBytes int
}

// role returns the part of the profile that applies.
func (c *Config) role() role {
	if c.Prefill {
		return c.Profile.prefill
	}
	return c.Profile.decode
}

// setDefaults loads the profile if c only names it, and takes from it each setting that is zero.
func (c *Config) setDefaults() (err error) {
	if c.Profile.context == 0 {
		c.Profile, err = LoadProfile(cmp.Or(c.Profile.Name, DefaultProfile))
		if err != nil {
			return err
		}
	}
	r := c.role()
	c.Context = cmp.Or(c.Context, r.kvTokens)
	c.Slots = cmp.Or(c.Slots, r.slots)
	c.Batch = cmp.Or(c.Batch, r.batch)
	c.Speed = cmp.Or(c.Speed, 1)
	c.TokenBytes = cmp.Or(c.TokenBytes, min(defaultTokenBytes, c.Profile.tokenBytes))
	if c.KVType == "" || c.KVType == "auto" {
		c.KVType = "f16"
	}
	return nil
}

func (c *Config) validate() error {
	_, knownType := kvTypes[c.KVType]
	switch {
	case !knownType:
		return fmt.Errorf("the KV type must be auto, f16 or q8_0, not %q", c.KVType)
	case c.Slots < 0 || c.Slots > maxSlots:
		return fmt.Errorf("slots must be 1 to %d, not %d", maxSlots, c.Slots)
	case c.Context < kvtransfer.BlockTokens || c.Context > maxContext:
		return fmt.Errorf("the context must be %d to %d tokens, not %d", kvtransfer.BlockTokens, maxContext, c.Context)
	case c.Batch < 0 || c.Batch%kvtransfer.BlockTokens != 0 || c.Batch > maxBatch:
		return fmt.Errorf("the batch must be a multiple of %d up to %d, not %d", kvtransfer.BlockTokens, maxBatch, c.Batch)
	case !(c.Speed >= minSpeed && c.Speed <= maxSpeed):
		return fmt.Errorf("the sim speed must be %g to %.0f, not %g", minSpeed, maxSpeed, c.Speed)
	case c.TokenBytes < idBytes || c.TokenBytes > c.Profile.tokenBytes:
		return fmt.Errorf("the sim's bytes for a token must be %d to the profile's %d, not %d", idBytes, c.Profile.tokenBytes, c.TokenBytes)
	}
	return nil
}

// Open returns an engine. It holds no resources, so it needs no closing.
func Open(c Config) (*Engine, error) {
	if err := c.setDefaults(); err != nil {
		return nil, err
	}
	if err := c.validate(); err != nil {
		return nil, err
	}
	p := c.Profile
	kind := kvTypes[c.KVType]
	fingerprint := &batonv1.Fingerprint{
		Weights:       digest(p.Model, p.tokenBytes, p.agreement, p.replay.digest),
		Tokenizer:     digest("bytes", p.vocabulary),
		Rope:          digest(p.context),
		StateFormat:   fmt.Sprintf("sim/1/%d-bytes", c.TokenBytes),
		KvType:        c.KVType,
		KvConvertible: true,
	}
	e := &Engine{
		vocabulary:      newVocabulary(p.vocabulary),
		predictor:       predictor{replay: p.replay, agreement: p.agreement, unlikelyRow: slices.Repeat([]float32{unlikelyLogit}, p.vocabulary)},
		codec:           codec{model: checksum(0, []byte(fingerprint.GetWeights())), tokenBytes: c.TokenBytes},
		kvType:          kind,
		times:           c.role().times,
		modelTokenBytes: float64(p.tokenBytes) * kind.relativeSize(),
		pacer:           pacer{speed: c.Speed},
		slots:           make([]sequence, c.Slots),
		inBatch:         make([]bool, c.Slots),
		maxBatchTokens:  max(c.Batch, c.Slots+1),
	}
	e.times.contextToken *= kind.relativeSize()
	e.info = engine.Info{
		Name:        "sim",
		Placement:   fmt.Sprintf("simulated %s (%s)", cmp.Or(c.role().device, p.Name), p.Model),
		OnGPU:       true,
		Simulated:   true,
		Fingerprint: fingerprint,
		BlockBytes:  e.codec.size(kind, kvtransfer.BlockTokens),
		Capacity: &batonv1.Capacity{
			ContextTokens: int32(min(c.Context, p.context)),
			KvTokens:      int32(c.Context),
			Slots:         int32(c.Slots),
			BatchTokens:   int32(c.Batch),
			KvTokenBytes:  int32(e.modelTokenBytes),
		},
	}
	if c.Speed != 1 {
		e.info.Placement += fmt.Sprintf(" at %g times its speed", c.Speed)
	}
	return e, nil
}

func digest(parts ...any) string {
	sum := sha256.Sum256(fmt.Appendln(nil, parts...))
	return hex.EncodeToString(sum[:8])
}
