package workload

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"math"
	"math/bits"
	"time"

	"github.com/baton/baton/services/openaiclient"
)

const (
	// These are how many tokens each hash id stands for.
	mooncakeBlockTokens, bailianBlockTokens = 512, 16
	// bytesPerToken estimates the length of a text in tokens.
	bytesPerToken = 4
	// defaultConversations is how many requests are taken from a file of conversations, which can hold gigabytes of text.
	defaultConversations = 1000
)

// parseJSON adds the rows of a Mooncake, Qwen-Bailian, ShareGPT or agent file to t. They are objects, in one list or one after another.
func parseJSON(t *trace, text io.Reader, isList bool, wanted int) error {
	counter := &lineCounter{text: text}
	decoder := json.NewDecoder(counter)
	unparsed := func() []byte {
		buffered, _ := io.ReadAll(decoder.Buffered())
		return buffered
	}
	nextValueLine := func() int { return counter.lineOf(bytes.TrimLeft(unparsed(), " \t\n,")) }

	if isList {
		if _, err := decoder.Token(); err != nil {
			return err
		}
	}
	for !t.full() && decoder.More() {
		var row json.RawMessage
		if err := decoder.Decode(&row); err != nil {
			return fmt.Errorf("line %d: the row that begins here is not JSON: %w", nextValueLine(), err)
		}
		if err := addJSONRow(t, row); err != nil {
			return fmt.Errorf("line %d: %w", counter.lineOf(append(row, unparsed()...)), err)
		}
		counter.endRow()
		if t.hasConversations() {
			t.limit = wanted
		}
		if t.hasText() {
			t.limit = wanted
			if wanted == MaxRequests {
				t.limit = defaultConversations
			}
		}
	}
	if t.full() {
		return nil
	}
	// A list must end with its closing bracket, and a series of objects with the end of the file.
	line := nextValueLine()
	if _, err := decoder.Token(); isList && err != nil || !isList && !errors.Is(err, io.EOF) {
		return fmt.Errorf("line %d: the JSON is cut off or broken here", line)
	}
	return nil
}

func addJSONRow(t *trace, row json.RawMessage) error {
	o, err := parseObject(row)
	if err != nil {
		return err
	}
	if o.get("requests") != nil {
		return addAgentConversation(t, o)
	}
	if t.hasConversations() {
		return errors.New("it has no requests, unlike the conversations before it")
	}
	if turns := o.get("conversations", "conversation", "messages", "items"); turns != nil {
		return addConversation(t, turns)
	}
	input, inputErr := o.count(inputNames, "input_length")
	output, outputErr := o.count(outputNames, "output_length")
	if err := cmp.Or(inputErr, outputErr); err != nil {
		return err
	}
	r := Request{Input: input, Output: output}
	timestamp := o.get(timeNames...)
	if len(t.requests) > 0 && t.timed != (timestamp != nil) {
		return errors.New("some rows have a timestamp and others none")
	}
	t.timed = timestamp != nil
	blockTokens := mooncakeBlockTokens
	if o.get(bailianField) != nil {
		blockTokens = bailianBlockTokens
	}
	blockTokens = cmp.Or(t.stated.blockTokens, blockTokens)
	r.Parts, err = hashedParts(o, r.Input, blockTokens)
	if err != nil {
		return err
	}
	if t.timed {
		hasMooncakeBlocks := r.Parts != nil && blockTokens == mooncakeBlockTokens
		r.At, err = arrivalOf(t, o, hasMooncakeBlocks)
		if err != nil {
			return err
		}
	}
	t.add(r)
	return nil
}

// arrivalOf reads a row's timestamp. Without a unit it counts milliseconds, as Mooncake's do, unless it is Qwen-Bailian's or a Unix time.
func arrivalOf(t *trace, o object, hasMooncakeBlocks bool) (time.Duration, error) {
	const firstUnixSecond, lastUnixSecond = 1e9, 4e9
	timestamp := o.get(timeNames...)
	number, err := parseNumber(timestamp)
	unit := cmp.Or(t.stated.timeUnit, o.timeUnit)
	if unit == 0 {
		likeliest := time.Millisecond
		if o.get(bailianField) != nil || number >= firstUnixSecond && number <= lastUnixSecond {
			likeliest = time.Second
		}
		t.assumedTimeUnit = cmp.Or(t.assumedTimeUnit, likeliest)
		unit = t.assumedTimeUnit
		// Mooncake's own timestamps are whole, and most programs that write fractions write seconds.
		if unit == time.Millisecond && number < firstUnixSecond && number > math.Trunc(number) && !hasMooncakeBlocks {
			return 0, fmt.Errorf("the timestamp %s could be seconds or milliseconds; give --trace-time-unit s, or --trace-time-unit ms",
				excerpt(timestamp))
		}
	}
	at, inRange := toDuration(number, unit)
	if err != nil || !inRange {
		return 0, fmt.Errorf("timestamp is %.40s, and not a number", timestamp)
	}
	return at, nil
}

// hashedParts turns a row's hash_ids into the parts of a prompt. Equal ids stand for a shared prefix.
func hashedParts(o object, input, blockTokens int) (parts []Part, _ error) {
	ids, err := o.hashIDs()
	if err != nil {
		return nil, err
	}
	if len(ids) > 0 && len(ids) != (input+blockTokens-1)/blockTokens {
		// Block sizes are powers of two, so the next one up is the likeliest.
		likeliest := 1 << bits.Len(uint(max(0, input-1)/len(ids)))
		return nil, fmt.Errorf("%d hash_ids do not stand for %d tokens, at %d each; if its blocks have another size, such as %d, "+
			"give --trace-block-size", len(ids), input, blockTokens, likeliest)
	}
	for i, id := range ids {
		parts = append(parts, Part{uint64(id), min(blockTokens, input-i*blockTokens)})
	}
	return parts, nil
}

// chatRoles maps the speakers in ShareGPT files to the roles of a chat.
var chatRoles = map[string]string{
	"human": "user", "user": "user", "system": "system",
	"gpt": "assistant", "chatgpt": "assistant", "assistant": "assistant", "bing": "assistant", "bard": "assistant",
}

// addConversation makes a request of a conversation's first question, with an output as long as the recorded answer.
func addConversation(t *trace, list json.RawMessage) error {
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
		role := chatRoles[normalizeName(cmp.Or(turn.From, turn.Role))]
		text := cmp.Or(turn.Value, turn.Content)
		tokens := min(maxTokens, (len(text)+bytesPerToken-1)/bytesPerToken)
		if role == "assistant" && asked {
			r.Output = tokens
			break
		}
		if tokens > 0 && (role == "user" || role == "system") {
			id := fnv.New64a()
			_, _ = io.WriteString(id, text)
			r.Messages = append(r.Messages, openaiclient.Message{Role: role, Content: text})
			r.Parts = append(r.Parts, Part{id.Sum64(), tokens})
			r.Input += tokens
			asked = asked || role == "user"
		}
	}
	t.add(r)
	return nil
}
