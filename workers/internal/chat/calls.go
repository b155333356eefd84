package chat

import (
	"regexp"
	"slices"
	"strings"
	"unicode"

	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
)

// detectCalls returns the format in which a template writes tool calls, which is the format that its model was trained to
// generate. In the result's Headers, the first probe tool's name stands for the name of any tool.
//
// It returns nil unless the template's own calls pass the format's grammar and parse back to what they were.
func (p *prober) detectCalls() *batonv1.CallForm {
	oneCall := probeCalls(probeArguments)
	if !strings.Contains(p.render(oneCall, probeResultOf(oneCall.GetToolCalls()[0])), probeResult) {
		return nil
	}
	opening, _, found := p.cutAtName(oneCall)
	format := p.splitOpening(opening)
	if !found || format == nil {
		return nil
	}
	if !p.detectObject(format) && !p.detectTags(format) {
		return nil
	}
	if proto.Equal(p.reasoning, harmony) {
		addHarmonySpellings(format)
	}
	if !p.roundTrips(format, awkwardArguments, "{}") {
		format.Between = ""
	}
	if !p.roundTrips(format, awkwardArguments) {
		return nil
	}
	return format
}

// cutAtName returns what the model would generate for a reply before and after its first call's name.
// Some formats have the name in a header too, so this is the last occurrence.
func (p *prober) cutAtName(reply *batonv1.ChatMessage) (before, after string, found bool) {
	text := p.generated(reply)
	at := strings.LastIndex(text, firstTool)
	if at < 0 {
		return "", "", false
	}
	return text[:at], trimTrailingSpace(text[at+len(firstTool):]), true
}

// afterName returns what the model would generate after the first call's name, for calls with these arguments.
func (p *prober) afterName(arguments ...string) string {
	_, after, _ := p.cutAtName(probeCalls(arguments...))
	return after
}

// triggerTag is like tagPattern, but does not take the brackets of MiniMax's separator "]<]minimax[>[" for a tag.
var triggerTag = regexp.MustCompile(`<[^<>\[\]\s]{1,64}>|\[/?[A-Z_]{1,32}\]`)

// splitOpening returns a format with the fields that follow from the text before the first tool's name: Headers, Trigger,
// Open and AfterText. It returns nil if that text has nothing by which a call could be recognized.
func (p *prober) splitOpening(opening string) *batonv1.CallForm {
	format := new(batonv1.CallForm)
	opening = p.withoutMarkers(opening)
	if header, rest, found := strings.Cut(opening, firstTool); found {
		format.Headers = []string{header + firstTool}
		opening = rest
	}
	opening = withAnyWords(opening)
	fixed, _, _ := strings.Cut(opening, formats.AnyWord)
	format.Trigger = fixed
	// A tag is a sure sign of a call wherever it occurs. Other text, such as bare JSON, counts as a call only at the start.
	format.AfterText = strings.HasPrefix(fixed, "<")
	for _, tag := range triggerTag.FindAllStringIndex(fixed, -1) {
		trigger := fixed[:tag[1]]
		if !slices.ContainsFunc(p.markers, func(marker string) bool { return strings.Contains(marker, trigger) }) {
			format.Trigger = trigger
			format.AfterText = true
			break
		}
	}
	if format.GetTrigger() == "" {
		return nil
	}
	format.Open = opening[len(format.GetTrigger()):]
	return format
}

// withoutMarkers removes white space and the markers of content from the start of a text.
func (p *prober) withoutMarkers(text string) string {
	for {
		text = strings.TrimLeftFunc(text, unicode.IsSpace)
		i := slices.IndexFunc(p.markers, func(marker string) bool { return strings.HasPrefix(text, marker) })
		if i < 0 {
			return text
		}
		text = text[len(p.markers[i]):]
	}
}

// variableWords matches what differs from call to call: an id, an index, or a name in a header.
var variableWords = regexp.MustCompile(strings.Join(probeIDs, "|") + "|" + secondTool + `|\b\d+\b`)

func withAnyWords(text string) string { return variableWords.ReplaceAllString(text, formats.AnyWord) }

// untilSecondName returns the text up to the second call's name, or "" if the template has not written that call.
func untilSecondName(text string) string {
	return withAnyWords(text[:max(0, strings.LastIndex(text, secondTool))])
}

// objectPattern matches probeArguments, as JSON or with another text in place of the string's quotes.
var objectPattern = regexp.MustCompile(`\{\s*(?:"PROBEKEY":\s*"PROBEVALUE"|PROBEKEY:(\S+?)PROBEVALUE\S+?)\s*\}`)

// detectObject completes a format whose arguments are one object, and reports whether they are.
func (p *prober) detectObject(format *batonv1.CallForm) bool {
	one := p.afterName(probeArguments)
	object := objectPattern.FindStringSubmatchIndex(one)
	if object == nil {
		return false
	}
	format.Middle = withAnyWords(one[:object[0]])
	format.Close = withAnyWords(one[object[1]:])
	if object[2] >= 0 {
		format.StringQuote = one[object[2]:object[3]]
	}
	two := p.afterName(probeArguments, probeArguments)
	if first := objectPattern.FindStringIndex(two); first != nil {
		format.Between = untilSecondName(two[first[1]:])
	}
	return true
}

// addHarmonySpellings adds the ways in which gpt-oss itself writes a call, which differ from its template's.
// The channel may come before the recipient, and the content type may be missing.
func addHarmonySpellings(format *batonv1.CallForm) {
	const message = "<|message|>"
	format.AfterText = true
	format.Headers = []string{"<|channel|>analysis "}
	format.Middle = message
	for _, channel := range []string{"", "<|channel|>commentary", "<|channel|>analysis"} {
		for _, contentType := range []string{"", " json", " code", " <|constrain|>json", "<|constrain|>json", " <|constrain|> json"} {
			format.OtherMiddles = append(format.OtherMiddles, channel+contentType+message)
		}
	}
}

// detectTags completes a format in which each argument has tags of its own, and reports whether they have.
func (p *prober) detectTags(format *batonv1.CallForm) bool {
	// The second key sorts after the first, for templates that sort them.
	const secondKey, secondValue = "PROBEOTHERKEY", "PROBEOTHERVALUE"
	const twoArguments = `{"PROBEKEY": "PROBEVALUE", "PROBEOTHERKEY": "PROBEOTHERVALUE"}`
	first, rest, _ := strings.Cut(p.afterName(twoArguments), probeKey)
	stringOpen, rest, _ := strings.Cut(rest, probeValue)
	afterFirst, rest, _ := strings.Cut(rest, secondKey)
	_, afterLast, found := strings.Cut(rest, secondValue)
	// A closing tag may repeat its key.
	afterFirst = strings.Replace(afterFirst, probeKey, formats.AnyWord, 1)
	afterLast = strings.Replace(afterLast, secondKey, formats.AnyWord, 1)
	closing := closingTag(formats.CommonPrefix(afterFirst, afterLast))
	if !found || closing == "" {
		return false
	}

	tags := &batonv1.ArgumentTags{First: withAnyWords(first), StringOpen: stringOpen, Close: closing, Next: afterFirst[len(closing):]}
	tags.OtherOpens = p.otherOpens(stringOpen)
	_, list, _ := strings.Cut(p.afterName(`{"PROBEKEY": ["PROBEVALUE"]}`), probeKey+stringOpen)
	if item, isTag := strings.CutPrefix(list, tags.GetNext()); isTag {
		tags.ItemKey, _, _ = strings.Cut(item, stringOpen)
	}
	format.Tags = tags
	format.Close = withAnyWords(afterLast[len(closing):])
	tags.Empty = strings.TrimSuffix(withAnyWords(p.afterName("{}")), format.GetClose())

	_, afterValue, _ := strings.Cut(p.afterName(probeArguments, probeArguments), probeValue)
	afterValue = strings.Replace(untilSecondName(afterValue), probeKey, formats.AnyWord, 1)
	format.Between = strings.TrimPrefix(afterValue, closing)
	return true
}

// closingTag returns the whole tags at the start of the text that follows every value. If one has the key, they end with that one.
// For example, "</value>\n<" gives "</value>".
func closingTag(text string) string {
	if key := strings.Index(text, formats.AnyWord); key >= 0 {
		return text[:key+strings.Index(text[key:], ">")+1]
	}
	return text[:strings.LastIndex(text, ">")+1]
}

// otherOpens returns the texts between a key and a value that is not a string. They may name the value's type.
func (p *prober) otherOpens(stringOpen string) []string {
	afterKey := func(value string) string {
		_, after, _ := strings.Cut(p.afterName(`{"PROBEKEY": `+value+"}"), probeKey)
		return after
	}
	const number = "7007"
	numberOpen, _, _ := strings.Cut(afterKey(number), number)
	opens := []string{numberOpen}
	if numberOpen == stringOpen {
		return opens
	}
	// Every opening tag ends as these two do: with `">` if they are ` type="string">` and ` type="number">`.
	end := numberOpen
	for !strings.HasSuffix(stringOpen, end) {
		end = end[1:]
	}
	for _, value := range []string{"true", "null", "[]", "{}"} {
		if start, _, found := strings.Cut(afterKey(value), end); found && !slices.Contains(opens, start+end) {
			opens = append(opens, start+end)
		}
	}
	return opens
}
