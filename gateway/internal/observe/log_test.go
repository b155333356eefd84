package observe

import (
	"bytes"
	"log/slog"
	"testing"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

// fill sets every field, and returns their paths.
func fill(m protoreflect.Message, prefix string) (paths []string) {
	values := map[protoreflect.Kind]any{
		protoreflect.StringKind: "a", protoreflect.Int32Kind: int32(1), protoreflect.Int64Kind: int64(1), protoreflect.DoubleKind: 1.0, protoreflect.BoolKind: true,
	}
	for i := range m.Descriptor().Fields().Len() {
		switch field := m.Descriptor().Fields().Get(i); {
		case field.Message() != nil:
			paths = append(paths, fill(m.Mutable(field).Message(), prefix+string(field.Name())+".")...)
			continue
		case field.IsList():
			m.Mutable(field).List().Append(protoreflect.ValueOf(values[field.Kind()]))
		default:
			m.Set(field, protoreflect.ValueOf(values[field.Kind()]))
		}
		paths = append(paths, prefix+string(m.Descriptor().Fields().Get(i).Name())+"=")
	}
	return paths
}

func TestALineHasTheWholeRecord(t *testing.T) {
	var line bytes.Buffer
	s := &batonv1.RequestSummary{Record: new(batonv1.Record), Usage: new(batonv1.Usage)}
	paths := append(fill(s.GetRecord().ProtoReflect(), " "), fill(s.GetUsage().ProtoReflect(), " ")...)
	logRequest(slog.New(slog.NewTextHandler(&line, nil)), time.Now(), s, "")
	testkit.WantText(t, line.String(), paths...)
}
