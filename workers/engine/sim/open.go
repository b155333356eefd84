// Package sim is an engine with no weights: a timing model for load tests and what-if runs.
//
// A [Profile] says how long each call takes and how large KV is. The tokens are a function of
// the tokens that a slot holds, and those travel in its KV, so a fault in a transfer shows in the output.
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

const leastSpeed, mostSpeed = 1e-3, 1e6

// Config says what to simulate. A zero value takes a default from the profile.
type Config struct {
	Profile Profile
	Prefill bool // the role

	Context int // KV space in tokens, for all sequences together
	Slots   int
	Batch   int
	KVType  string // "f16", "q8_0", or "auto", which is f16

	// Speed divides the profile's times.
	Speed float64
	// TokenBytes is how many bytes are really exported for a token in f16. Times still follow the profile's size.
	TokenBytes int
}

// complete fills in the defaults and checks the rest.
func (c *Config) complete() (r role, err error) {
	if c.Profile.context == 0 {
		c.Profile, err = LoadProfile(cmp.Or(c.Profile.Name, DefaultProfile))
		if err != nil {
			return r, err
		}
	}
	r = c.Profile.decode
	if c.Prefill {
		r = c.Profile.prefill
	}
	c.Context, c.Slots, c.Batch = cmp.Or(c.Context, r.kvTokens), cmp.Or(c.Slots, r.slots), cmp.Or(c.Batch, r.batch)
	c.Speed, c.TokenBytes = cmp.Or(c.Speed, 1), cmp.Or(c.TokenBytes, c.Profile.tokenBytes)
	if c.KVType == "" || c.KVType == "auto" {
		c.KVType = "f16"
	}
	switch _, knownType := kvTypes[c.KVType]; {
	case !knownType:
		err = fmt.Errorf("the KV type must be auto, f16 or q8_0, not %q", c.KVType)
	case c.Slots < 0 || c.Slots > maxSlots:
		err = fmt.Errorf("slots must be 1 to %d, not %d", maxSlots, c.Slots)
	case c.Context < kvtransfer.BlockTokens || c.Context > maxContext:
		err = fmt.Errorf("the context must be %d to %d tokens, not %d", kvtransfer.BlockTokens, maxContext, c.Context)
	case c.Batch < 0 || c.Batch%kvtransfer.BlockTokens != 0 || c.Batch > maxBatch:
		err = fmt.Errorf("the batch must be a multiple of %d up to %d, not %d", kvtransfer.BlockTokens, maxBatch, c.Batch)
	case !(c.Speed >= leastSpeed && c.Speed <= mostSpeed):
		err = fmt.Errorf("the sim speed must be %g to %.0f, not %g", leastSpeed, mostSpeed, c.Speed)
	case c.TokenBytes < idBytes || c.TokenBytes > c.Profile.tokenBytes:
		err = fmt.Errorf("the sim's bytes for a token must be %d to the profile's %d, not %d", idBytes, c.Profile.tokenBytes, c.TokenBytes)
	}
	return r, err
}

// Open returns an engine, which holds nothing that needs closing.
func Open(c Config) (*Engine, error) {
	r, err := c.complete()
	if err != nil {
		return nil, err
	}
	p, kind := c.Profile, kvTypes[c.KVType]
	fingerprint := &batonv1.Fingerprint{
		Weights:       digest(p.Model, p.tokenBytes, p.agreement, p.replay.digest),
		Tokenizer:     digest("bytes", p.vocabulary),
		Rope:          digest(p.context),
		StateFormat:   fmt.Sprintf("sim/1/%d-bytes", c.TokenBytes),
		KvType:        c.KVType,
		KvConvertible: true,
	}
	e := &Engine{
		vocabulary: newVocabulary(p.vocabulary),
		predictor:  predictor{p.replay, p.agreement, slices.Repeat([]float32{unlikely}, p.vocabulary)},
		codec:      codec{checksum(0, []byte(fingerprint.GetWeights())), c.TokenBytes},
		kvType:     kind,
		times:      r.times,
		trueBytes:  float64(p.tokenBytes) * kind.share(),
		pacer:      pacer{speed: c.Speed},
		slots:      make([]sequence, c.Slots),
		inBatch:    make([]bool, c.Slots),
		batchRoom:  max(c.Batch, c.Slots+1),
	}
	e.times.contextToken *= kind.share()
	e.info = engine.Info{
		Name:        "sim",
		Placement:   "simulated " + p.Name,
		OnGPU:       true,
		Simulated:   true,
		Fingerprint: fingerprint,
		BlockBytes:  e.codec.size(kind, kvtransfer.BlockTokens),
		Capacity: &batonv1.Capacity{
			ContextTokens: int32(min(c.Context, p.context)),
			KvTokens:      int32(c.Context),
			Slots:         int32(c.Slots),
			BatchTokens:   int32(c.Batch),
			KvTokenBytes:  int32(e.trueBytes),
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
