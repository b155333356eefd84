package status

import (
	"cmp"
	"encoding/json"

	"google.golang.org/protobuf/encoding/protojson"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

// JSON returns one line: the fleet's fields, and "activity" and "usage" unless those are nil.
func JSON(fleet *batonv1.FleetStatus, activity *batonv1.Activity, usage *batonv1.UsageReport) (string, error) {
	options := protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true}
	fields := map[string]json.RawMessage{}
	data, err := options.Marshal(fleet)
	err = cmp.Or(err, json.Unmarshal(data, &fields))
	if err == nil && activity != nil {
		fields["activity"], err = options.Marshal(activity)
	}
	if err == nil && usage != nil {
		fields["usage"], err = options.Marshal(usage)
	}
	if err != nil {
		return "", err
	}
	data, err = json.Marshal(fields)
	return string(data) + "\n", err
}
