package workload

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/baton/baton/services/openaiclient"
)

const (
	// hashTokens is how many tokens each of Mooncake's hash ids stands for.
	hashTokens = 512
	// bytesPerToken estimates a text's length.
	bytesPerToken = 4
	maxRowBytes   = 64 << 20
	// usualChats is how many requests are taken from a file of conversations, which can hold gigabytes of text.
	usualChats = 1000
)

// lineCounter counts the lines that have been read through it, and bounds what is read for one row.
type lineCounter struct {
	io.Reader
	lines, rowBytes int
}

func (c *lineCounter) Read(p []byte) (int, error) {
	if c.rowBytes > maxRowBytes {
		return 0, fmt.Errorf("a row is larger than %d MiB", maxRowBytes>>20)
	}
	n, err := c.Reader.Read(p)
	c.lines, c.rowBytes = c.lines+bytes.Count(p[:n], []byte("\n")), c.rowBytes+n
	return n, err
}

// nextLine returns the line of the decoder's next value.
func (c *lineCounter) nextLine(decoder *json.Decoder) int {
	ahead, _ := io.ReadAll(decoder.Buffered())
	ahead = bytes.TrimLeft(ahead, " \t\n,")
	return 1 + c.lines - bytes.Count(ahead, []byte("\n"))
}

// readJSON takes a list of objects, or one after another.
func (t *trace) readJSON(text io.Reader, list bool, wanted int) error {
	counter := &lineCounter{Reader: text}
	decoder := json.NewDecoder(counter)
	if list {
		if _, err := decoder.Token(); err != nil {
			return err
		}
	}
	for !t.full() && decoder.More() {
		var row json.RawMessage
		if err := decoder.Decode(&row); err != nil {
			line := counter.nextLine(decoder)
			return fmt.Errorf("line %d: the row that begins here is not JSON: %w", line, err)
		}
		if err := t.addRow(row); err != nil {
			ahead, _ := io.ReadAll(decoder.Buffered())
			return fmt.Errorf("line %d: %w", 1+counter.lines-bytes.Count(ahead, []byte("\n"))-bytes.Count(row, []byte("\n")), err)
		}
		counter.rowBytes = 0
		if len(t.requests) > 0 && t.requests[0].Messages != nil {
			t.most = wanted
			if wanted == MaxRequests {
				t.most = usualChats
			}
		}
	}
	if t.full() {
		return nil
	}
	line := counter.nextLine(decoder)
	if _, err := decoder.Token(); list && err != nil || !list && !errors.Is(err, io.EOF) {
		return fmt.Errorf("line %d: the JSON is cut off or broken here", line)
	}
	return nil
}

// fields are an object's values by their plain names.
type fields struct {
	values   map[string]json.RawMessage
	timeUnit time.Duration
}

func fieldsOf(row json.RawMessage) (fields, error) {
	var named map[string]json.RawMessage
	if json.Unmarshal(row, &named) != nil {
		return fields{}, fmt.Errorf("%.40s is not an object", row)
	}
	plain := fields{values: map[string]json.RawMessage{}}
	for _, name := range slices.Sorted(maps.Keys(named)) {
		if string(named[name]) != "null" {
			plain.values[plainName(name)] = named[name]
		}
		if slices.Contains(timeNames, plainName(name)) {
			plain.timeUnit = unitOf(name, time.Millisecond)
		}
	}
	return plain, nil
}

func (f fields) first(names ...string) json.RawMessage {
	for _, name := range names {
		if f.values[name] != nil {
			return f.values[name]
		}
	}
	return nil
}

func numberOf(value json.RawMessage) (float64, error) {
	return strconv.ParseFloat(strings.Trim(string(value), `" `), 64)
}

func (f fields) tokens(names []string, usual string) (int, error) {
	value := f.first(names...)
	if value == nil {
		return 0, fmt.Errorf("it has neither Mooncake's %s nor ShareGPT's conversations", usual)
	}
	number, err := numberOf(value)
	if err != nil || number < 0 || number > maxTokens || number != math.Trunc(number) {
		return 0, fmt.Errorf("%s is %.40s, and not a count of up to %d", usual, value, maxTokens)
	}
	return int(number), nil
}

func (t *trace) addRow(row json.RawMessage) error {
	f, err := fieldsOf(row)
	if err != nil {
		return err
	}
	if turns := f.first("conversations", "conversation", "messages", "items"); turns != nil {
		return t.addConversation(turns)
	}
	var r Request
	var inputErr, outputErr error
	r.Input, inputErr = f.tokens(inputNames, "input_length")
	r.Output, outputErr = f.tokens(outputNames, "output_length")
	if err := cmp.Or(inputErr, outputErr); err != nil {
		return err
	}
	stamp, unit := f.first(timeNames...), f.timeUnit
	if len(t.requests) > 0 && t.timed != (stamp != nil) {
		return errors.New("some rows have a timestamp and others none")
	}
	t.timed = stamp != nil
	if t.timed {
		number, err := numberOf(stamp)
		if err == nil {
			r.At, err = sinceZero(number, unit)
		}
		if err != nil {
			return fmt.Errorf("timestamp is %.40s, and not a number", stamp)
		}
	}
	r.Parts, err = hashedParts(f.first("hashids"), r.Input)
	if err == nil {
		t.add(r)
	}
	return err
}

func hashedParts(list json.RawMessage, input int) (parts []Part, err error) {
	var ids []int64
	if list != nil && json.Unmarshal(list, &ids) != nil {
		return nil, fmt.Errorf("hash_ids is %.40s, and not a list of whole numbers", list)
	}
	if len(ids) > 0 && len(ids) != (input+hashTokens-1)/hashTokens {
		return nil, fmt.Errorf("%d hash_ids do not stand for %d tokens, at %d each", len(ids), input, hashTokens)
	}
	for i, id := range ids {
		parts = append(parts, Part{uint64(id), min(hashTokens, input-i*hashTokens)})
	}
	return parts, nil
}

var roles = map[string]string{
	"human": "user", "user": "user", "system": "system",
	"gpt": "assistant", "chatgpt": "assistant", "assistant": "assistant", "bing": "assistant", "bard": "assistant",
}

// addConversation asks its first question, for an answer as long as the recorded one.
func (t *trace) addConversation(list json.RawMessage) error {
	var turns []struct{ From, Role, Value, Content string }
	if err := json.Unmarshal(list, &turns); err != nil {
		return errors.New(`conversations is not a list of turns with "from" and "value"`)
	}
	if t.timed {
		return errors.New("a conversation follows rows with timestamps")
	}
	var r Request
	asked := false
	for _, turn := range turns {
		role, text := roles[plainName(cmp.Or(turn.From, turn.Role))], cmp.Or(turn.Value, turn.Content)
		tokens := min(maxTokens, (len(text)+bytesPerToken-1)/bytesPerToken)
		if role == "assistant" && asked {
			r.Output = tokens
			break
		}
		if tokens > 0 && (role == "user" || role == "system") {
			id := fnv.New64a()
			_, _ = io.WriteString(id, text)
			r.Messages, r.Parts = append(r.Messages, openaiclient.Message{Role: role, Content: text}), append(r.Parts, Part{id.Sum64(), tokens})
			r.Input, asked = r.Input+tokens, asked || role == "user"
		}
	}
	t.add(r)
	return nil
}
