package kvtransfer

import (
	"encoding/hex"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

var testModel = &batonv1.Fingerprint{Weights: "w", Tokenizer: "t", Rope: "r", StateFormat: "s", KvType: "f16"}

func counting(length int) []int32 {
	tokens := make([]int32, length)
	for i := range tokens {
		tokens[i] = int32(i)
	}
	return tokens
}

func blocksOf(model *batonv1.Fingerprint, salt string, tokens []int32) []Extent {
	return NewChain(model, salt, tokens).Blocks(0, len(tokens))
}

// Workers of different releases must agree on keys. These were worked out with Python's hashlib.
func TestKeysHaveGoldenValues(t *testing.T) {
	extents := blocksOf(testModel, "tenant", counting(70))
	for i, want := range []struct {
		start, end int
		key        string
	}{
		{0, 64, "a3d1d4f7f688558e70bcb1f695978a317ec36bad2306603483c952894ac472d5"},
		{64, 70, "aa1feb01643c5254396eaac6a6e3de475948d49e15a80b99c9695a9795a35a37"},
	} {
		if got := extents[i]; len(extents) != 2 || got.Start != want.start || got.End != want.end || hex.EncodeToString(got.Key[:]) != want.key {
			t.Errorf("block %d of %d is %d to %d with the key %x", i, len(extents), got.Start, got.End, got.Key)
		}
	}
}

func TestAKeyCoversEverythingBeforeIt(t *testing.T) {
	last := func(model *batonv1.Fingerprint, salt string, tokens []int32) Key {
		return blocksOf(model, salt, tokens)[1].Key
	}
	usual, changed := last(testModel, "", counting(128)), counting(128)
	changed[3]++
	for name, key := range map[string]Key{
		"an earlier token": last(testModel, "", changed),
		"the salt":         last(testModel, "other", counting(128)),
		"the length":       last(testModel, "", counting(127)),
		"a field's end":    last(&batonv1.Fingerprint{Weights: "wt", Rope: "r", StateFormat: "s"}, "", counting(128)),
	} {
		if key == usual {
			t.Errorf("%s does not change the key", name)
		}
	}
	if last(testModel, "", counting(200)) != usual {
		t.Error("later tokens change the key")
	}
	chain := NewChain(testModel, "", counting(200))
	key := chain.Checkpoint(128).Key
	if key == usual || key == chain.Checkpoint(127).Key || key == NewChain(testModel, "", changed).Checkpoint(128).Key {
		t.Error("a checkpoint's key does not depend on its position and all tokens before it")
	}
}

func TestEveryFingerprintFieldIsComparedAndNamed(t *testing.T) {
	testkit.Check(t, Compatible(testModel, proto.CloneOf(testModel)))
	fields := testModel.ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		field, other, value := fields.Get(i), proto.CloneOf(testModel), protoreflect.ValueOfString("other")
		// These follow from the others.
		if field.Name() == "kv_convertible" || field.Name() == "whole_state" || field.Name() == "checkpoints" {
			continue
		}
		if field.Kind() == protoreflect.BoolKind {
			value = protoreflect.ValueOfBool(true)
		}
		other.ProtoReflect().Set(field, value)
		testkit.WantError(t, Compatible(testModel, other), "differ in "+string(field.Name()))
	}
}
