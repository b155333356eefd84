package workload

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io"

	"github.com/baton/baton/services/openaiclient"
)

const (
	// hashTokens is how many tokens each of Mooncake's hash ids stands for.
	hashTokens = 512
	// bytesPerToken estimates the length of a text in tokens.
	bytesPerToken = 4
	// defaultConversations is how many requests are taken from a file of conversations, which can hold gigabytes of text.
	defaultConversations = 1000
)

// parseJSON adds the rows of a Mooncake, ShareGPT or agent file to t. They are objects, either in one list or one after another.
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
	if t.timed {
		number, err := parseNumber(timestamp)
		at, inRange := toDuration(number, o.timeUnit)
		if err != nil || !inRange {
			return fmt.Errorf("timestamp is %.40s, and not a number", timestamp)
		}
		r.At = at
	}
	r.Parts, err = hashedParts(o, r.Input)
	if err != nil {
		return err
	}
	t.add(r)
	return nil
}

// hashedParts turns Mooncake's hash_ids into the parts of a prompt. Equal ids stand for a shared prefix.
func hashedParts(o object, input int) (parts []Part, _ error) {
	ids, err := o.hashIDs()
	if err != nil {
		return nil, err
	}
	if len(ids) > 0 && len(ids) != (input+hashTokens-1)/hashTokens {
		return nil, fmt.Errorf("%d hash_ids do not stand for %d tokens, at %d each", len(ids), input, hashTokens)
	}
	for i, id := range ids {
		parts = append(parts, Part{uint64(id), min(hashTokens, input-i*hashTokens)})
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
