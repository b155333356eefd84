package llamacpp

import (
	"errors"
	"fmt"
)

// labelBytes is the size of the label that precedes llama.cpp's state in each block and checkpoint of a model that has
// checkpoints. It has the first position and the end, which are equal for a checkpoint. llama.cpp accepts any state at any
// position, and cannot tell which positions a block has whose partial state is empty.
const labelBytes = 8

func rangeLabel(start, end int) []byte {
	return le.AppendUint32(le.AppendUint32(make([]byte, 0, labelBytes), uint32(start)), uint32(end))
}

var errNoLabel = errors.New("the KV is too short")

func readLabel(labelled []byte) (start, end int, err error) {
	if len(labelled) < labelBytes {
		return 0, 0, errNoLabel
	}
	return int(le.Uint32(labelled)), int(le.Uint32(labelled[4:])), nil
}

// cutLabel returns the state after a label, which must name the given positions.
func cutLabel(labelled []byte, wantStart, wantEnd int) (state []byte, err error) {
	start, end, err := readLabel(labelled)
	if err != nil {
		return nil, err
	}
	if start != wantStart || end != wantEnd {
		return nil, fmt.Errorf("the KV holds positions %d to %d, not %d to %d", start, end, wantStart, wantEnd)
	}
	return labelled[labelBytes:], nil
}
