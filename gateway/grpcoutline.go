package gateway

import (
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/baton/baton/gateway/internal/api"
)

// outlineOf is jsonbody.Outline for protobuf. A malformed message is left for the parser to refuse.
func outlineOf(message []byte, kind protoreflect.MessageDescriptor) (*api.Outline, error) {
	// The start of a live chat is a whole ChatRequest. A field that comes several times is the merger of all its occurrences.
	if start := kind.Fields().ByName("start"); start != nil {
		var chat []byte
		eachField(message, kind, func(field protoreflect.FieldDescriptor, value []byte) {
			if field == start {
				chat = append(chat, value...)
			}
		})
		return outlineOf(chat, start.Message())
	}
	outline := new(api.Outline)
	// The items of one field need not be next to each other.
	fields := make([]api.FieldOutline, kind.Fields().Len())
	eachField(message, kind, func(field protoreflect.FieldDescriptor, value []byte) {
		if field.Name() == "model" {
			outline.Model = string(value)
		}
		fields[field.Index()].Items++
		countField(&fields[field.Index()], field, value, 1)
	})
	for i, field := range fields {
		field.Name = string(kind.Fields().Get(i).Name())
		if err := outline.Add(field); err != nil {
			return nil, err
		}
	}
	return outline, nil
}

// countField adds one occurrence of a field, at a depth within a top-level field, to the outline of that.
func countField(outline *api.FieldOutline, field protoreflect.FieldDescriptor, value []byte, depth int) {
	switch {
	case field.IsList() && field.Kind() == protoreflect.Int32Kind:
		numbers := countVarints(value)
		outline.Values += numbers
		outline.Numbers += numbers
		outline.LongestList = max(outline.LongestList, numbers)
	case field.Message() == nil:
		// A single number or string lies within its message.
		if field.IsList() {
			outline.Values++
		}
	case depth <= protowire.DefaultRecursionLimit:
		outline.Values++
		eachField(value, field.Message(), func(inner protoreflect.FieldDescriptor, value []byte) { countField(outline, inner, value, depth+1) })
	}
}

// countVarints counts by each varint's last byte, which is the only one below 0x80.
func countVarints(packed []byte) (count int) {
	for _, b := range packed {
		if b < 0x80 {
			count++
		}
	}
	return count
}

// eachField calls visit with each known field of a message, and the field's bytes without their tag and length.
func eachField(message []byte, kind protoreflect.MessageDescriptor, visit func(protoreflect.FieldDescriptor, []byte)) {
	var field protoreflect.FieldDescriptor
	for len(message) > 0 {
		number, wireType, tagBytes := protowire.ConsumeTag(message)
		if tagBytes < 0 {
			return
		}
		valueBytes := protowire.ConsumeFieldValue(number, wireType, message[tagBytes:])
		if valueBytes < 0 {
			return
		}
		value := message[tagBytes : tagBytes+valueBytes]
		message = message[tagBytes+valueBytes:]
		if wireType == protowire.BytesType {
			value, _ = protowire.ConsumeBytes(value)
		}
		if field == nil || field.Number() != number {
			field = kind.Fields().ByNumber(number)
		}
		if field != nil {
			visit(field, value)
		}
	}
}
