package kvtransfer

import (
	"fmt"
	"strconv"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// Compatible returns an error that names the first field in which two workers differ.
func Compatible(prefill, decode *batonv1.Fingerprint) error {
	for _, field := range []struct{ name, prefill, decode string }{
		{"weights", prefill.GetWeights(), decode.GetWeights()},
		{"tokenizer", prefill.GetTokenizer(), decode.GetTokenizer()},
		{"rope", prefill.GetRope(), decode.GetRope()},
		{"state_format", prefill.GetStateFormat(), decode.GetStateFormat()},
		{"kv_type", prefill.GetKvType(), decode.GetKvType()},
		{"kv_rotation", strconv.FormatBool(prefill.GetKvRotation()), strconv.FormatBool(decode.GetKvRotation())},
	} {
		if field.prefill != field.decode {
			return fmt.Errorf("the workers differ in %s (prefill %s, decode %s); give both the same model, engine and KV type",
				field.name, field.prefill, field.decode)
		}
	}
	return nil
}

// Format is how a copy of a block writes its numbers down.
type Format struct {
	Type    string // "f16" or "q8_0"
	Rotated bool
}

// FormatOf returns the format that an engine exports and imports.
func FormatOf(f *batonv1.Fingerprint) Format { return Format{f.GetKvType(), f.GetKvRotation()} }
