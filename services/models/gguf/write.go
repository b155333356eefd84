package gguf

import (
	"encoding/binary"
	"fmt"
	"io"
	"math"

	parser "github.com/gpustack/gguf-parser-go"
)

const (
	formatVersion = 3
	alignment     = 32
)

// Writer collects the metadata and tensors of a new file.
type Writer struct {
	keys     uint64
	metadata []byte
	tensors  []Tensor
}

// Tensor is a matrix or vector whose rows are read one at a time, so that a
// model larger than memory can be written.
type Tensor struct {
	Name  string
	Shape []int // outermost first, as in PyTorch
	Type  Type
	// Row fills values with the row of that index.
	Row func(index int, values []float32) error
	// Quantized, if set, is used instead of Row for a Q8 tensor. It fills values with the next row as signed bytes, and returns their scale.
	Quantized func(values []byte) (scale float32)
}

func (t Tensor) columns() int { return t.Shape[len(t.Shape)-1] }

func (t Tensor) rows() int {
	rows := 1
	for _, n := range t.Shape[:len(t.Shape)-1] {
		rows *= n
	}
	return rows
}

func (t Tensor) size() int { return t.rows() * t.Type.rowBytes(t.columns()) }

var le = binary.LittleEndian

func appendString(to []byte, s string) []byte {
	return append(le.AppendUint64(to, uint64(len(s))), s...)
}

// key counts a new metadata entry, and returns the metadata with the entry's name and type appended. The caller appends the value.
func (w *Writer) key(name string, kind parser.GGUFMetadataValueType) []byte {
	w.keys++
	return le.AppendUint32(appendString(w.metadata, name), uint32(kind))
}

func (w *Writer) array(name string, kind parser.GGUFMetadataValueType, length int) []byte {
	return le.AppendUint64(le.AppendUint32(w.key(name, parser.GGUFMetadataValueTypeArray), uint32(kind)), uint64(length))
}

// String adds a text value.
func (w *Writer) String(name, value string) {
	w.metadata = appendString(w.key(name, parser.GGUFMetadataValueTypeString), value)
}

// Uint adds a 32-bit count.
func (w *Writer) Uint(name string, value int) {
	w.metadata = le.AppendUint32(w.key(name, parser.GGUFMetadataValueTypeUint32), uint32(value))
}

// Float adds a 32-bit float.
func (w *Writer) Float(name string, value float64) {
	w.metadata = le.AppendUint32(w.key(name, parser.GGUFMetadataValueTypeFloat32), math.Float32bits(float32(value)))
}

// Bool adds a flag.
func (w *Writer) Bool(name string, value bool) {
	w.metadata = append(w.key(name, parser.GGUFMetadataValueTypeBool), 0)
	if value {
		w.metadata[len(w.metadata)-1] = 1
	}
}

// Strings adds a list of texts.
func (w *Writer) Strings(name string, values []string) {
	w.metadata = w.array(name, parser.GGUFMetadataValueTypeString, len(values))
	for _, value := range values {
		w.metadata = appendString(w.metadata, value)
	}
}

// Ints adds a list of integers.
func (w *Writer) Ints(name string, values []int32) {
	w.metadata = w.array(name, parser.GGUFMetadataValueTypeInt32, len(values))
	for _, value := range values {
		w.metadata = le.AppendUint32(w.metadata, uint32(value))
	}
}

// randomWeightsKey marks a model whose weights were never trained. As metadata, the mark survives a renaming of the file.
const randomWeightsKey = "baton.random_weights"

// MarkRandomWeights makes File.HasRandomWeights true.
func (w *Writer) MarkRandomWeights() { w.Bool(randomWeightsKey, true) }

// MarkShard marks the file as shard number index, counted from 0, of a model with the given totals of shards and tensors.
func (w *Writer) MarkShard(index, shards, tensors int) {
	w.metadata = le.AppendUint16(w.key("split.no", parser.GGUFMetadataValueTypeUint16), uint16(index))
	w.metadata = le.AppendUint16(w.key("split.count", parser.GGUFMetadataValueTypeUint16), uint16(shards))
	w.metadata = le.AppendUint32(w.key("split.tensors.count", parser.GGUFMetadataValueTypeInt32), uint32(tensors))
}

// ByteAlphabet returns the character by which byte-level BPE spells each byte. A printable byte stands for itself,
// and the other bytes get the characters from U+0100 on.
func ByteAlphabet() []string {
	const bytes = 256
	letters := make([]string, bytes)
	spare := rune(bytes)
	for b := range rune(bytes) {
		letters[b] = string(b)
		if b <= ' ' || b >= 0x7f && b <= 0xa0 || b == 0xad {
			letters[b] = string(spare)
			spare++
		}
	}
	return letters
}

// Add appends a tensor. A Q8 tensor whose rows are not a whole number of Q8_0 blocks is stored as F16.
func (w *Writer) Add(t Tensor) {
	if t.Type == Q8 && t.columns()%q8Block != 0 {
		t.Type = F16
	}
	w.tensors = append(w.tensors, t)
}

// Size returns the length of the file.
func (w *Writer) Size() int64 {
	size := int64(len(w.header()))
	for _, t := range w.tensors {
		size += int64(t.size() + padding(t.size()))
	}
	return size
}

func padding(size int) int { return (alignment - size%alignment) % alignment }

func (w *Writer) header() []byte {
	header := le.AppendUint32([]byte("GGUF"), formatVersion)
	header = le.AppendUint64(le.AppendUint64(header, uint64(len(w.tensors))), w.keys)
	header = append(header, w.metadata...)
	offset := 0
	for _, t := range w.tensors {
		header = le.AppendUint32(appendString(header, t.Name), uint32(len(t.Shape)))
		for i := range t.Shape {
			header = le.AppendUint64(header, uint64(t.Shape[len(t.Shape)-1-i]))
		}
		header = le.AppendUint64(le.AppendUint32(header, uint32(t.Type)), uint64(offset))
		offset += t.size() + padding(t.size())
	}
	return append(header, make([]byte, padding(len(header)))...)
}

// Encode writes the file.
func (w *Writer) Encode(out io.Writer) error {
	if _, err := out.Write(w.header()); err != nil {
		return err
	}
	var encoded []byte
	for _, t := range w.tensors {
		values := make([]float32, t.columns())
		quantized := make([]byte, t.columns())
		for row := range t.rows() {
			if t.Quantized != nil {
				scale := t.Quantized(quantized)
				encoded = appendQuantized(encoded[:0], quantized, scale)
			} else {
				if err := t.Row(row, values); err != nil {
					return fmt.Errorf("tensor %s: %w", t.Name, err)
				}
				encoded = t.Type.appendRow(encoded[:0], values)
			}
			if _, err := out.Write(encoded); err != nil {
				return err
			}
		}
		if _, err := out.Write(make([]byte, padding(t.size()))); err != nil {
			return err
		}
	}
	return nil
}
