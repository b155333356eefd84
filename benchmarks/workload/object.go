package workload

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// object is one row's values by their normalized names, without the nulls.
type object struct {
	values map[string]json.RawMessage
	// timeUnit is the unit that the name of the row's timestamp ends in, or 0.
	timeUnit time.Duration
}

func parseObject(row json.RawMessage) (object, error) {
	var named map[string]json.RawMessage
	if json.Unmarshal(row, &named) != nil {
		return object{}, fmt.Errorf("%s is not an object", excerpt(row))
	}
	o := object{values: map[string]json.RawMessage{}}
	for _, name := range slices.Sorted(maps.Keys(named)) {
		if string(named[name]) != "null" {
			o.values[normalizeName(name)] = named[name]
		}
		if slices.Contains(timeNames, normalizeName(name)) {
			o.timeUnit = unitOf(name)
		}
	}
	return o, nil
}

// get returns the value of the first of the names that the object has, or nil.
func (o object) get(names ...string) json.RawMessage {
	for _, name := range names {
		if o.values[name] != nil {
			return o.values[name]
		}
	}
	return nil
}

// count returns the number of tokens under one of the names. An error calls the field by Mooncake's name for it.
func (o object) count(names []string, mooncakeName string) (int, error) {
	value := o.get(names...)
	if value == nil {
		return 0, fmt.Errorf("it has neither Mooncake's %s nor ShareGPT's conversations nor an agent's requests", mooncakeName)
	}
	return parseTokens(value, mooncakeName)
}

// tokens returns the number of tokens in a field, or 0 if the object lacks it.
func (o object) tokens(field string) (int, error) {
	value := o.get(normalizeName(field))
	if value == nil {
		return 0, nil
	}
	return parseTokens(value, field)
}

// seconds returns the time in a field, or 0 if the object lacks it.
func (o object) seconds(field string) (time.Duration, error) {
	// A year's limit keeps sums of times within a time.Duration.
	const year = 365 * 24 * 3600
	value := o.get(normalizeName(field))
	if value == nil {
		return 0, nil
	}
	number, err := parseNumber(value)
	if err != nil || !(number >= 0 && number <= year) {
		return 0, fmt.Errorf("%s is %s, and not 0 to %d seconds", field, excerpt(value), year)
	}
	return time.Duration(math.Round(number * float64(time.Second))), nil
}

// word returns the letters of a field's value, in lower case.
func (o object) word(name string) string { return normalizeName(string(o.get(name))) }

func (o object) hashIDs() (ids []int64, _ error) {
	if list := o.get("hashids"); list != nil && json.Unmarshal(list, &ids) != nil {
		return nil, fmt.Errorf("hash_ids is %s, and not a list of whole numbers", excerpt(list))
	}
	return ids, nil
}

// excerpt returns the beginning of a value on one line, for an error.
func excerpt(value json.RawMessage) string {
	const looked = 1000
	return fmt.Sprintf("%.40s", strings.Join(strings.Fields(string(value[:min(len(value), looked)])), " "))
}

func parseTokens(value json.RawMessage, field string) (int, error) {
	number, err := parseNumber(value)
	if err != nil || number < 0 || number > maxTokens || number != math.Trunc(number) {
		return 0, fmt.Errorf("%s is %s, and not a count of up to %d", field, excerpt(value), maxTokens)
	}
	return int(number), nil
}

// parseNumber also takes a number in quotes.
func parseNumber(value json.RawMessage) (float64, error) {
	return strconv.ParseFloat(strings.Trim(string(value), `" `), 64)
}
