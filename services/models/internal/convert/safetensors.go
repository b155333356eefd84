package convert

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"github.com/x448/float16"
)

const maxHeaderBytes = 100 << 20

var elementBytes = map[string]int{"F32": 4, "F16": 2, "BF16": 2}

// storedTensor is a tensor in a safetensors file.
type storedTensor struct {
	DType   string   `json:"dtype"`
	Shape   []int    `json:"shape"`
	Offsets [2]int64 `json:"data_offsets"`
	data    *io.SectionReader
}

// readSafetensors adds a file's tensors to found. The file is a 64-bit length,
// a JSON header of that length, and the data.
func readSafetensors(file *os.File, found map[string]storedTensor) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	var length int64
	err = binary.Read(file, binary.LittleEndian, &length)
	if err != nil || length <= 0 || length > min(maxHeaderBytes, info.Size()-8) {
		return errors.New("it has no valid header; if it is a Git LFS pointer, run `git lfs pull`")
	}
	var header map[string]json.RawMessage
	if err := json.NewDecoder(io.LimitReader(file, length)).Decode(&header); err != nil {
		return err
	}
	delete(header, "__metadata__")
	base := 8 + length
	for name, raw := range header {
		var t storedTensor
		if err := json.Unmarshal(raw, &t); err != nil {
			return fmt.Errorf("tensor %s: %w", name, err)
		}
		start, end := t.Offsets[0], t.Offsets[1]
		if start < 0 || end < start || end > info.Size()-base {
			return errors.New("it is cut short; download it again")
		}
		t.data = io.NewSectionReader(file, base+start, end-start)
		found[name] = t
	}
	return nil
}

func (t storedTensor) fitsShape() bool {
	// The size is a float because a damaged shape could overflow an integer.
	size := float64(elementBytes[t.DType])
	for _, n := range t.Shape {
		size *= float64(n)
	}
	return size > 0 && size == float64(t.data.Size())
}

// readRow decodes one row into values, whose length is the length of a row.
func (t storedTensor) readRow(row int, values []float32) error {
	raw := make([]byte, len(values)*elementBytes[t.DType])
	if _, err := t.data.ReadAt(raw, int64(row)*int64(len(raw))); err != nil {
		return err
	}
	switch t.DType {
	case "BF16":
		for i := range values {
			values[i] = math.Float32frombits(uint32(binary.LittleEndian.Uint16(raw[2*i:])) << 16)
		}
	case "F16":
		for i := range values {
			values[i] = float16.Frombits(binary.LittleEndian.Uint16(raw[2*i:])).Float32()
		}
	default:
		for i := range values {
			values[i] = math.Float32frombits(binary.LittleEndian.Uint32(raw[4*i:]))
		}
	}
	return nil
}
