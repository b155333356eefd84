package kvtransfer

import (
	"fmt"
	"strconv"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// SameKeys reports whether two workers give a prompt's blocks the same keys.
func SameKeys(a, b *batonv1.Fingerprint) bool {
	return a.GetWeights() == b.GetWeights() && a.GetTokenizer() == b.GetTokenizer() &&
		a.GetRope() == b.GetRope() && a.GetStateFormat() == b.GetStateFormat()
}

// Compatible returns nil if the receiver can use the sender's KV, if need be after converting its type.
// Otherwise the error names the first field in which the two workers differ.
func Compatible(sender, receiver *batonv1.Fingerprint) error {
	if SameKeys(sender, receiver) && FormatOf(sender) == FormatOf(receiver) {
		return nil
	}
	type field struct{ name, sender, receiver string }
	fields := []field{
		{"weights", sender.GetWeights(), receiver.GetWeights()},
		{"tokenizer", sender.GetTokenizer(), receiver.GetTokenizer()},
		{"rope", sender.GetRope(), receiver.GetRope()},
		{"state_format", sender.GetStateFormat(), receiver.GetStateFormat()},
	}
	if FormatOf(sender) != FormatOf(receiver) && (!sender.GetKvConvertible() || !receiver.GetKvConvertible()) {
		fields = append(fields,
			field{"kv_type", sender.GetKvType(), receiver.GetKvType()},
			field{"kv_rotation", strconv.FormatBool(sender.GetKvRotation()), strconv.FormatBool(receiver.GetKvRotation())})
	}
	for _, f := range fields {
		if f.sender != f.receiver {
			return fmt.Errorf("the workers differ in %s (prefill %s, decode %s); give both the same model, engine and KV type",
				f.name, f.sender, f.receiver)
		}
	}
	return nil
}

// Format is the number format of KV. Rotated is set if llama.cpp's Hadamard rotation was applied before quantizing.
type Format struct {
	Type    string // "f16" or "q8_0"
	Rotated bool
}

// FormatOf returns the format that an engine exports and imports.
func FormatOf(f *batonv1.Fingerprint) Format { return Format{f.GetKvType(), f.GetKvRotation()} }

// Model is what the sender or the receiver of a transfer needs to know of its own engine.
type Model struct {
	Fingerprint *batonv1.Fingerprint
	// BlockBytes bounds the size of each BlockTokens tokens' KV.
	BlockBytes     int
	CheckpointSize CheckpointSize
	// Convert is the engine's conversion between KV formats.
	Convert func(state []byte, from, to Format) ([]byte, error)
}

// wireFormat returns the smaller of the two workers' formats. That saves bandwidth, and loses no precision that the receiver would keep.
func (m Model) wireFormat(receiver *batonv1.Fingerprint, quantized bool) Format {
	own, theirs := FormatOf(m.Fingerprint), FormatOf(receiver)
	switch {
	case own.Type != "f16" || !m.Fingerprint.GetKvConvertible() || !receiver.GetKvConvertible():
		return own
	case theirs == own && quantized:
		return Format{"q8_0", true}
	default:
		return theirs
	}
}

func (m Model) convert(b Block, from, to Format) (_ Block, err error) {
	if from == to {
		return b, nil
	}
	b.Data, err = m.Convert(b.Data, from, to)
	if err != nil {
		return b, fmt.Errorf("convert the block at position %d from %s to %s: %w", b.Start, from.Type, to.Type, err)
	}
	b.Checksum = Checksum(b.Data)
	return b, nil
}
