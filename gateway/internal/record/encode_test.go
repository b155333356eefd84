package record

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

// fill gives every field of a message a value of its own, and returns the fields' keys as a log line has them.
func fill(m protoreflect.Message, prefix string) (keys []string) {
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		name := prefix + string(field.Name())
		value := map[protoreflect.Kind]protoreflect.Value{
			protoreflect.StringKind: protoreflect.ValueOfString(`"` + name + "\n"),
			protoreflect.Int32Kind:  protoreflect.ValueOfInt32(int32(field.Number())),
			protoreflect.Int64Kind:  protoreflect.ValueOfInt64(1 << 40),
			protoreflect.DoubleKind: protoreflect.ValueOfFloat64(float64(field.Number()) + 0.125),
			protoreflect.BoolKind:   protoreflect.ValueOfBool(true),
		}[field.Kind()]
		switch {
		case field.Message() != nil:
			keys = append(keys, fill(m.Mutable(field).Message(), name+".")...)
			continue
		case field.IsList():
			m.Mutable(field).List().Append(value)
		default:
			m.Set(field, value)
		}
		keys = append(keys, " "+name+"=")
	}
	return keys
}

func logLine(t *testing.T, r *batonv1.Record) string {
	var line bytes.Buffer
	slog.New(slog.NewTextHandler(&line, nil)).LogAttrs(t.Context(), slog.LevelInfo, "request", AppendLogAttrs(nil, r)...)
	return line.String()
}

func TestBothFormsHaveEveryFieldOfTheMessage(t *testing.T) {
	full := new(batonv1.Record)
	keys := fill(full.ProtoReflect(), "")
	testkit.WantText(t, logLine(t, full), keys...)

	read := new(batonv1.Record)
	testkit.Check(t, protojson.Unmarshal(testkit.Must(json.Marshal(JSON{full})), read))
	full.Unknown = nil
	if !proto.Equal(read, full) {
		t.Errorf("the JSON reads as\n%v\nwant\n%v", read, full)
	}
}

func TestTheJSONKeepsZerosAndLeavesOutUnknownCounts(t *testing.T) {
	r := &batonv1.Record{KvBytes: 5, Cache: new(batonv1.CacheHits), Unknown: []string{"preemptions", "drafted_tokens"}}
	const want = `{"route":"","prefill_worker":"","decode_worker":"","kv_bytes":5,"prompt_tokens_on_decode":0,"migrations":0,"fallbacks":[],` +
		`"ttft_ms":0,"answered_by":"","class":"","cache":{"memory_tokens":0,"disk_tokens":0,"peer_tokens":0},"accepted_tokens":0}`
	if got := string(testkit.Must(json.Marshal(JSON{r}))); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	testkit.WantText(t, logLine(t, r), `msg=request kv_bytes=5 ttft_ms=0 unknown="[preemptions drafted_tokens]"`)
}
