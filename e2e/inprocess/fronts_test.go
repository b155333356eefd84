package inprocess

import (
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	rpcstatus "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/testkit"
)

// ask is one request, as members of a JSON object.
type ask struct {
	// both and parameters go to every front end. OpenAI's API has the parameters at the top level, and the others in an object.
	both, parameters string
	// native and nativeParameters go only to gRPC and REST, and openai only to OpenAI's API.
	native, nativeParameters, openai string
	key                              string
}

func object(members ...string) string {
	return "{" + strings.Join(slices.DeleteFunc(members, func(m string) bool { return m == "" }), ", ") + "}"
}

func (a ask) isChat() bool { return strings.Contains(a.both+a.native, `"messages"`) }
func (a ask) nativeBody() string {
	return object(a.both, a.native, `"parameters": `+object(a.parameters, a.nativeParameters))
}

// outcome is a reply in terms that all front ends share.
type outcome struct {
	Status         int
	Error          string
	RetryAfter     bool
	Model          string
	Answers        []said
	Prompt, Output int32

	field  string
	record *batonv1.Record
	// unnamedField is set for an error of an API that does not say which field is at fault.
	unnamedField bool
	// parsedArguments is set where the calls' arguments came as JSON values, and so lost their spelling.
	parsedArguments bool
}

type said struct {
	Text, Reasoning, Finish string
	Calls                   []string
	Pieces                  []string
	Logprobs                []float64
	Tops                    int
}

func (o *outcome) answer(index int32) *said {
	for int(index) >= len(o.Answers) {
		o.Answers = append(o.Answers, said{})
	}
	return &o.Answers[index]
}

func (s *said) addCall(t *testing.T, index int, id, name, arguments string) {
	if (index == len(s.Calls)) != (id != "" && name != "") {
		t.Fatalf("call %d of %d has the id %q and the name %q", index, len(s.Calls), id, name)
	}
	if index == len(s.Calls) {
		s.Calls = append(s.Calls, name)
	}
	s.Calls[index] += arguments
}

func (s *said) addLogprob(piece string, logprob float64, tops int) {
	s.Pieces = append(s.Pieces, piece)
	s.Logprobs = append(s.Logprobs, logprob)
	s.Tops += tops
}

func (o *outcome) addEvent(t *testing.T, event *batonv1.Event) {
	o.Model = event.GetModel()
	if event.GetRequestId() == "" {
		t.Errorf("%v has no request id", event)
	}
	if delta := event.GetDelta(); delta != nil {
		s := o.answer(delta.GetIndex())
		s.Text += delta.GetText()
		s.Reasoning += delta.GetReasoning()
		for _, call := range delta.GetToolCalls() {
			s.addCall(t, int(call.GetIndex()), call.GetId(), call.GetName(), call.GetArguments())
		}
		for _, l := range delta.GetLogprobs() {
			s.addLogprob(string(l.GetPiece()), l.GetLogprob(), len(l.GetTop()))
		}
	}
	if finish := event.GetFinish(); finish != nil {
		o.answer(finish.GetIndex()).Finish = strings.ToLower(strings.TrimPrefix(finish.GetReason().String(), "FINISH_REASON_"))
		o.Prompt = finish.GetUsage().GetPromptTokens()
		o.Output = finish.GetUsage().GetCompletionTokens()
		o.record = finish.GetRecord()
	}
}

func (o *outcome) addCompletion(t *testing.T, c *batonv1.Completion) {
	for _, choice := range c.GetChoices() {
		delta := &batonv1.Delta{
			Index: choice.GetIndex(), Text: choice.GetText(), Reasoning: choice.GetReasoning(), Logprobs: choice.GetLogprobs(),
		}
		for i, call := range choice.GetToolCalls() {
			delta.ToolCalls = append(delta.ToolCalls, &batonv1.ToolCallDelta{
				Index: int32(i), Id: call.GetId(), Name: call.GetName(), Arguments: call.GetArguments(),
			})
		}
		finish := &batonv1.Finish{Index: choice.GetIndex(), Reason: choice.GetFinishReason(), Usage: c.GetUsage(), Record: c.GetRecord()}
		o.addEvent(t, &batonv1.Event{RequestId: c.GetRequestId(), Model: c.GetModel(), Kind: &batonv1.Event_Delta{Delta: delta}})
		o.addEvent(t, &batonv1.Event{RequestId: c.GetRequestId(), Model: c.GetModel(), Kind: &batonv1.Event_Finish{Finish: finish}})
	}
}

func (o *outcome) addStatus(t *testing.T, s *status.Status) {
	o.Status = runtime.HTTPStatusFromCode(s.Code())
	o.Error = s.Message()
	for _, detail := range s.Details() {
		switch detail := detail.(type) {
		case *errdetails.BadRequest:
			o.field = detail.GetFieldViolations()[0].GetField()
		case *errdetails.RetryInfo:
			o.RetryAfter = detail.GetRetryDelay().AsDuration() > 0
		case error:
			t.Error(detail)
		}
	}
}

func wantHeaders(t *testing.T, get func(string) string, plainReply bool) {
	if get("X-Request-Id") == "" || plainReply && (get("X-First-Token-Ms") == "" || !strings.Contains(get("Server-Timing"), "ttft;dur=")) {
		t.Error("the reply lacks its request id or its timing")
	}
}

func overGRPC(t *testing.T, c *cluster, a ask, streams bool) (o outcome) {
	var request proto.Message = new(batonv1.GenerateRequest)
	method := "/baton.v1.InferenceService/Generate"
	if a.isChat() {
		request = new(batonv1.ChatRequest)
		method = "/baton.v1.InferenceService/Chat"
	}
	check(t, protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal([]byte(a.nativeBody()), request))
	if streams {
		method += "Stream"
	}
	ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+a.key)
	stream := testkit.Must(c.conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, method))
	// If the send fails, the receive below says why.
	_ = stream.SendMsg(request)
	var err error
	for err == nil {
		if !streams {
			completion := new(batonv1.Completion)
			err = stream.RecvMsg(completion)
			o.addCompletion(t, completion)
			continue
		}
		event := new(batonv1.Event)
		err = stream.RecvMsg(event)
		if err == nil {
			o.addEvent(t, event)
		}
	}
	o.Status = http.StatusOK
	if !errors.Is(err, io.EOF) {
		o.addStatus(t, status.Convert(err))
		if !slices.ContainsFunc(status.Convert(err).Details(), func(d any) bool { _, ok := d.(*errdetails.RequestInfo); return ok }) {
			t.Errorf("%v has no request id", err)
		}
		return o
	}
	header := testkit.Must(stream.Header())
	wantHeaders(t, func(name string) string { return strings.Join(header.Get(name), "") }, !streams)
	return o
}

func overREST(t *testing.T, c *cluster, a ask, streams bool) (o outcome) {
	path := map[bool]string{true: "/baton/v1/chat", false: "/baton/v1/generate"}[a.isChat()] + map[bool]string{true: "/stream"}[streams]
	reply := c.send(http.MethodPost, path, a.nativeBody(), a.key)
	wantHeaders(t, reply.header.Get, !streams && reply.status == http.StatusOK)
	for line := range strings.Lines(reply.body) {
		wrapped := decode[struct{ Result, Error json.RawMessage }](t, line)
		event := new(batonv1.Event)
		completion := new(batonv1.Completion)
		failure := new(rpcstatus.Status)
		switch {
		case wrapped.Error != nil || reply.status != http.StatusOK:
			check(t, protojson.Unmarshal([]byte(cmp.Or(string(wrapped.Error), line)), failure))
			o.addStatus(t, status.FromProto(failure))
		case streams:
			check(t, protojson.Unmarshal(wrapped.Result, event))
			o.addEvent(t, event)
		default:
			check(t, protojson.Unmarshal([]byte(line), completion))
			o.addCompletion(t, completion)
		}
	}
	o.Status = reply.status
	o.RetryAfter = reply.header.Get("Retry-After") != ""
	return o
}

type openaiTurn struct {
	Role, Content string
	Reasoning     string `json:"reasoning_content"`
	Calls         []struct {
		Index    *int
		ID       string
		Function struct{ Name, Arguments string }
	} `json:"tool_calls"`
}

type openaiReply struct {
	Model   string
	Choices []struct {
		Index          int32
		Text           string
		Message, Delta *openaiTurn
		Finish         string `json:"finish_reason"`
		Logprobs       struct {
			Content []struct {
				Bytes   []byte
				Logprob float64
				Top     []struct{} `json:"top_logprobs"`
			}
			Tokens []string
			Values []float64            `json:"token_logprobs"`
			Top    []map[string]float64 `json:"top_logprobs"`
		}
	}
	Usage struct {
		Prompt int32 `json:"prompt_tokens"`
		Output int32 `json:"completion_tokens"`
	}
	Baton json.RawMessage
	Error struct{ Message, Param string }
}

func (o *outcome) addOpenAI(t *testing.T, r openaiReply) {
	o.Model = r.Model
	o.Prompt = r.Usage.Prompt
	o.Output = r.Usage.Output
	o.Error = r.Error.Message
	o.field = r.Error.Param
	if r.Baton != nil {
		o.record = new(batonv1.Record)
		check(t, protojson.Unmarshal(r.Baton, o.record))
	}
	for _, choice := range r.Choices {
		s := o.answer(choice.Index)
		turn := cmp.Or(choice.Message, choice.Delta, &openaiTurn{})
		if choice.Delta != nil && turn.Role != "" && len(choice.Logprobs.Content) > 0 {
			t.Error("SDKs would count the first chunk's log probabilities twice")
		}
		s.Text += turn.Content + choice.Text
		s.Reasoning += turn.Reasoning
		s.Finish = choice.Finish
		for i, call := range turn.Calls {
			s.addCall(t, *cmp.Or(call.Index, &i), call.ID, call.Function.Name, call.Function.Arguments)
		}
		for _, l := range choice.Logprobs.Content {
			s.addLogprob(string(l.Bytes), l.Logprob, len(l.Top))
		}
		for i, token := range choice.Logprobs.Tokens {
			s.addLogprob(token, choice.Logprobs.Values[i], len(choice.Logprobs.Top[i]))
		}
	}
}

func overOpenAI(t *testing.T, c *cluster, a ask, streams bool) (o outcome) {
	path := map[bool]string{true: "/v1/chat/completions", false: "/v1/completions"}[a.isChat()]
	streaming := map[bool]string{true: `"stream": true, "stream_options": {"include_usage": true}`}[streams]
	reply := c.send(http.MethodPost, path, object(a.both, a.parameters, a.openai, streaming), a.key)
	wantHeaders(t, reply.header.Get, !streams && reply.status == http.StatusOK)
	if !utf8.ValidString(reply.body) {
		t.Errorf("%q is not UTF-8", reply.body)
	}
	bodies := []string{reply.body}
	if streams && reply.status == http.StatusOK {
		bodies = reply.events()
	}
	for _, body := range bodies {
		if body != "[DONE]" {
			o.addOpenAI(t, decode[openaiReply](t, body))
		}
	}
	if streams && (o.Error == "") != (slices.Index(bodies, "[DONE]") == len(bodies)-1) {
		t.Errorf("the stream ends with %s", bodies[len(bodies)-1])
	}
	o.Status = reply.status
	o.RetryAfter = reply.header.Get("Retry-After") != ""
	return o
}

// onEveryFront sends a request over gRPC, REST and OpenAI's completions, and over the Responses and Messages APIs if they can express
// it, with and without streaming. It calls before, if set, ahead of each.
func onEveryFront(t *testing.T, c *cluster, a ask, before func(), judge func(*testing.T, outcome)) {
	fronts := map[string]func(*testing.T, *cluster, ask, bool) outcome{"gRPC": overGRPC, "REST": overREST, "OpenAI": overOpenAI}
	if asResponses(t, a) != nil {
		fronts["Responses"] = overResponses
	}
	if asMessages(t, a) != nil {
		fronts["Messages"] = overMessages
	}
	for name, front := range fronts {
		for form, streams := range map[string]bool{" plain": false, " stream": true} {
			t.Run(name+form, func(t *testing.T) {
				if before != nil {
					before()
				}
				judge(t, front(t, c, a, streams))
			})
		}
	}
}
