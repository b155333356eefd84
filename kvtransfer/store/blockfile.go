package store

import (
	"bytes"
	"crypto/sha256"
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

	"github.com/baton/baton/kvtransfer"
)

// A block's file is called KEY-START-END-FORMAT.kv, and holds, in this order:
//
//	the line "baton kv file 1 NAME", where NAME is the file's own name
//	unless START is 0, the parent's key and the block's token ids, whose hash is KEY
//	the CRC-32C of the data
//	the data, as the engine exported it
//
// A checkpoint's START equals its END, and it has no token ids. Numbers have four bytes, little-endian.
// The file's modification time is the block's last use.
const fileVersion = "1"

const checksumBytes = 4

var (
	fileNamePattern = regexp.MustCompile(`^([0-9a-f]{64})-(\d{1,9})-(\d{1,9})-\w+\.kv`)

	errDamaged = errors.New("it is damaged, or of another version")
)

func fileName(e kvtransfer.Extent, f kvtransfer.Format) string {
	rotation := ""
	if f.Rotated {
		rotation = "_rotated"
	}
	return fmt.Sprintf("%x-%d-%d-%s%s.kv", e.Key, e.Start, e.End, f.Type, rotation)
}

// parseFileName also accepts the name of a half-written file, and of a file in another KV format, so that those can be deleted.
func parseFileName(name string) (e kvtransfer.Extent, ok bool) {
	parts := fileNamePattern.FindStringSubmatch(name)
	if parts == nil {
		return e, false
	}
	// The pattern allows only what parses.
	_, _ = hex.Decode(e.Key[:], []byte(parts[1]))
	e.Start, _ = strconv.Atoi(parts[2])
	e.End, _ = strconv.Atoi(parts[3])
	return e, true
}

func firstLine(name string) []byte { return []byte("baton kv file " + fileVersion + " " + name + "\n") }

// fileHeader returns what precedes the checksum.
func fileHeader(name string, e kvtransfer.Extent) []byte {
	if e.Start == 0 {
		return firstLine(name)
	}
	return e.AppendPreimage(firstLine(name))
}

// readHeader adds the parent's key and the token ids to the extent that a file's name gives.
func readHeader(path string, e kvtransfer.Extent) (kvtransfer.Extent, error) {
	if e.Start == 0 {
		return e, nil
	}
	isBlock := e.Start%kvtransfer.BlockTokens == 0 && e.Tokens() >= 1 && e.Tokens() <= kvtransfer.BlockTokens
	if !isBlock && !e.IsCheckpoint() {
		return e, errDamaged
	}
	file, err := os.Open(path)
	if err != nil {
		return e, err
	}
	defer func() { _ = file.Close() }()
	preimage := make([]byte, len(e.Parent)+4*e.Tokens())
	if _, err := file.ReadAt(preimage, int64(len(firstLine(filepath.Base(path))))); err != nil {
		return e, err
	}
	if sha256.Sum256(preimage) != e.Key {
		return e, errDamaged
	}
	e.Parent = kvtransfer.Key(preimage)
	for id := range slices.Chunk(preimage[len(e.Parent):], 4) {
		e.TokenIDs = append(e.TokenIDs, int32(binary.LittleEndian.Uint32(id)))
	}
	return e, nil
}

func fileSize(name string, b kvtransfer.Block) int64 {
	return int64(len(fileHeader(name, b.Extent)) + checksumBytes + len(b.Data))
}

func encodeFile(w io.Writer, name string, b kvtransfer.Block) error {
	if _, err := w.Write(binary.LittleEndian.AppendUint32(fileHeader(name, b.Extent), b.Checksum)); err != nil {
		return err
	}
	_, err := w.Write(b.Data)
	return err
}

func decodeFile(content []byte, name string, e kvtransfer.Extent) (kvtransfer.Block, error) {
	rest, ok := bytes.CutPrefix(content, fileHeader(name, e))
	if !ok || len(rest) <= checksumBytes {
		return kvtransfer.Block{}, errDamaged
	}
	b := kvtransfer.Block{Extent: e, Data: rest[checksumBytes:], Checksum: binary.LittleEndian.Uint32(rest)}
	if kvtransfer.Checksum(b.Data) != b.Checksum {
		return kvtransfer.Block{}, errDamaged
	}
	return b, nil
}
