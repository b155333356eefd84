package kvtransfer

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
)

// A block's file is called KEY-START-END-FORMAT.kv, and holds
//
//	the line "baton kv file 1 NAME", with the file's own name
//	unless START is 0, the parent's key and the block's token ids, whose hash is KEY
//	the CRC-32C of the data
//	the data, as the engine exported it
//
// Numbers have four bytes, little-endian. Its time of modification is its last use.
const fileVersion = "1"

var (
	fileName = regexp.MustCompile(`^([0-9a-f]{64})-(\d{1,9})-(\d{1,9})-\w+\.kv`)

	errDamaged = errors.New("it is damaged, or of another version")
)

func nameOf(e Extent, f Format) string {
	rotation := ""
	if f.Rotated {
		rotation = "_rotated"
	}
	return fmt.Sprintf("%x-%d-%d-%s%s.kv", e.Key, e.Start, e.End, f.Type, rotation)
}

// parseName also takes the name of a file that was left half written, or is in another format.
func parseName(name string) (e Extent, ok bool) {
	parts := fileName.FindStringSubmatch(name)
	if parts == nil {
		return e, false
	}
	// The pattern allows nothing that fails.
	_, _ = hex.Decode(e.Key[:], []byte(parts[1]))
	e.Start, _ = strconv.Atoi(parts[2])
	e.End, _ = strconv.Atoi(parts[3])
	return e, true
}

func firstLine(name string) []byte { return []byte("baton kv file " + fileVersion + " " + name + "\n") }

func head(name string, e Extent) []byte {
	if e.Start == 0 {
		return firstLine(name)
	}
	return appendTokens(append(firstLine(name), e.parent[:]...), e.tokens)
}

// readHead completes the extent that a file's name gives.
func readHead(path string, e Extent) (Extent, error) {
	if e.Start == 0 {
		return e, nil
	}
	if e.Start%BlockTokens != 0 || e.Tokens() < 1 || e.Tokens() > BlockTokens {
		return e, errDamaged
	}
	file, err := os.Open(path)
	if err != nil {
		return e, err
	}
	defer func() { _ = file.Close() }()
	content := make([]byte, len(Key{})+4*e.Tokens())
	if _, err := file.ReadAt(content, int64(len(firstLine(filepath.Base(path))))); err != nil {
		return e, err
	}
	e.parent = Key(content)
	for id := range slices.Chunk(content[len(Key{}):], 4) {
		e.tokens = append(e.tokens, int32(binary.LittleEndian.Uint32(id)))
	}
	if e.hash() != e.Key {
		return e, errDamaged
	}
	return e, nil
}

func fileSize(name string, b Block) int64 { return int64(len(head(name, b.Extent)) + 4 + len(b.Data)) }

func encodeFile(w io.Writer, name string, b Block) error {
	if _, err := w.Write(binary.LittleEndian.AppendUint32(head(name, b.Extent), b.checksum)); err != nil {
		return err
	}
	_, err := w.Write(b.Data)
	return err
}

func decodeFile(content []byte, name string, e Extent) (Block, error) {
	rest, ok := bytes.CutPrefix(content, head(name, e))
	if !ok || len(rest) <= 4 || checksum(rest[4:]) != binary.LittleEndian.Uint32(rest) {
		return Block{}, errDamaged
	}
	return Block{Extent: e, Data: rest[4:], checksum: binary.LittleEndian.Uint32(rest)}, nil
}
