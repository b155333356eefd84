//go:build templates

package chat

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"maps"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/output/jsontree"
	"github.com/baton/baton/services/output/xgrammar"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/internal/external/engineclient"
)

var templatesDir = flag.String("templates", "", "llama.cpp's folder models/templates")

var xgrammarPython = flag.String("xgrammar", "python3", "a Python that has the package xgrammar")

// shipped stands in for the vocabulary of a template's model: every tag in the template is a control token.
type shipped struct {
	engine.Vocabulary
	source string
}

func (shipped) IsEnd(token int32) bool        { return int(token) < len(knownEnds) }
func (shipped) ChatFormat() engine.ChatFormat { return engine.ChatFormat{BOS: "<s>", EOS: "</s>"} }
func (s shipped) Specials() (specials []engine.Special) {
	for i, text := range slices.Concat(knownEnds, tagPattern.FindAllString(s.source, -1)) {
		specials = append(specials, engine.Special{ID: int32(i), Text: text, Control: true})
	}
	return specials
}

// shippedTemplates returns each template's source by its name.
func shippedTemplates(t *testing.T) map[string]string {
	t.Helper()
	sources := map[string]string{}
	for _, path := range testkit.Must(filepath.Glob(filepath.Join(*templatesDir, "*.jinja"))) {
		sources[strings.TrimSuffix(filepath.Base(path), ".jinja")] = string(testkit.Must(os.ReadFile(path)))
	}
	if len(sources) == 0 {
		t.Fatal("found no template; -templates names their folder")
	}
	return sources
}

func shippedRenderer(t *testing.T, name string) *renderer {
	t.Helper()
	source := shippedTemplates(t)[name]
	r, err := newRenderer(shipped{source: source}, source)
	testkit.Check(t, err)
	return r
}

// families must all have their own format, in each template whose name has one of these.
var families = []string{"Qwen3.5", "Qwen3-Coder", "GLM", "MiniMax-M", "Nemotron", "DeepSeek-V", "gemma-4", "gpt-oss"}

func TestShippedTemplatesCallInTheirOwnFormat(t *testing.T) {
	sources := shippedTemplates(t)
	var native, others []string
	for _, name := range slices.Sorted(maps.Keys(sources)) {
		source := sources[name]
		r, err := newRenderer(shipped{source: source}, source)
		if err == nil && r.calls != nil {
			err = checkOwnCalls(r, knownEnds)
			if closing := r.calls.GetClose(); len(closing) > 100 {
				t.Errorf("%s: the model would have to write %q after each call", name, closing)
			}
			if err == nil {
				native = append(native, name)
				continue
			}
			t.Errorf("%s: %v", name, err)
		}
		// A template that fails here counts as one that renders calls, if it mentions them.
		rendered := ""
		if r != nil {
			rendered = (&prober{template: r.template}).afterQuestion(probeCalls(probeArguments))
		}
		if strings.Contains(rendered, firstTool) || rendered == "" && strings.Contains(source, "tool_calls") {
			others = append(others, name)
			t.Logf("%s has the generic format (%v); it renders %q", name, err, rendered)
		}
	}
	t.Logf("%d of %d templates that render calls have their own format: %s", len(native), len(native)+len(others), native)
	if len(others)*10 > len(native)+len(others) {
		t.Errorf("more than a tenth have the generic format: %s", others)
	}
	for _, name := range others {
		if slices.ContainsFunc(families, func(family string) bool { return strings.Contains(name, family) }) {
			t.Errorf("%s has the generic format", name)
		}
	}
}

// behindServer stands in for an external engine with a template. It has a token for each character.
type behindServer struct{ template chatTemplate }

func (behindServer) Tokenize(_ context.Context, text string, _ bool) ([]int32, error) {
	return []rune(text), nil
}

func (behindServer) Detokenize(_ context.Context, tokens []int32) (string, error) {
	return string(tokens), nil
}

func (s behindServer) TokenizeChat(_ context.Context, chat engineclient.Chat) ([]int32, error) {
	c := conversation{noGenerationPrompt: chat.NoGenerationPrompt}
	c.variables, _ = jsontree.Parse(string(chat.Variables))
	for _, tool := range chat.Tools {
		f := testkit.Must(jsontree.Parse(string(tool))).Get("function")
		c.tools = append(c.tools, &batonv1.Tool{
			Name: f.Get("name").Text, Description: f.Get("description").Text, Parameters: f.Get("parameters").String(),
		})
	}
	for _, m := range chat.Messages {
		message := &batonv1.ChatMessage{Role: m.Role, Content: m.Content, Name: m.Name, ToolCallId: m.ToolCallID, Reasoning: m.Reasoning}
		for _, text := range m.ToolCalls {
			call := testkit.Must(jsontree.Parse(string(text)))
			f := call.Get("function")
			message.ToolCalls = append(message.ToolCalls, &batonv1.ToolCall{
				Id: call.Get("id").Text, Name: f.Get("name").Text, Arguments: f.Get("arguments").Text,
			})
		}
		c.messages = append(c.messages, message)
	}
	text, err := s.template.render(c)
	if err != nil {
		return nil, &engineclient.Error{Code: codes.InvalidArgument, Status: http.StatusBadRequest, Message: err.Error()}
	}
	return []rune(removeSentinels(text)), nil
}

// xgrammarCase is a structural tag, with texts that it must allow and texts that it must forbid.
type xgrammarCase struct {
	Name, Tag          string
	Allowed, Forbidden []string
}

func TestShippedTemplatesHaveTheSameFormatsBehindAServer(t *testing.T) {
	// XGrammar takes neither Python's literals nor optional properties out of order, so these arguments need neither.
	const (
		parameters = `{"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}, "c": {"$ref": "#/$defs/unit"}, ` +
			`"d": {"type": "array", "items": {"type": "integer"}}}, "required": ["a", "b"], "$defs": {"unit": {"enum": ["cm", "in"]}}}`
		full, least = `{"a": "x \"y\"\n<z> é", "b": -7, "c": "cm", "d": [1, 2]}`, `{"a": "12", "b": 0}`
	)
	tools := []*batonv1.Tool{{Name: firstTool, Parameters: parameters, Strict: true}, {Name: secondTool, Parameters: parameters}}
	var cases []xgrammarCase
	for name, source := range shippedTemplates(t) {
		local, err := newRenderer(shipped{source: source}, source)
		if err != nil || local.calls == nil {
			continue
		}
		external := testkit.Must(NewExternal(t.Context(), behindServer{local.template}))
		if got := external.renderer; !proto.Equal(got.calls, local.calls) || !slices.Equal(got.markers, local.markers) {
			t.Errorf("%s: behind a server, the calls are %v with the markers %q, and not %v", name, got.calls, got.markers, local.calls)
			continue
		}
		p := &prober{template: local.template, reasoning: local.reasoning, endTokens: knownEnds}
		write := func(arguments ...string) string { return strings.TrimSpace(p.generated(probeCalls(arguments...))) }
		for _, choice := range []string{formats.Auto, formats.Required, formats.None} {
			chat := &batonv1.ChatRequest{Messages: history{userMessage("Hi")}, Tools: tools, ToolChoice: choice}
			prompt := testkit.Must(external.Tokenize(t.Context(), &batonv1.TokenizeRequest{Chat: chat, FormatVersion: formats.Version}))
			if got := prompt.GetForm().GetCalls(); got.GetTrigger() != local.calls.GetTrigger() || got.GetOpen() != local.calls.GetOpen() {
				t.Errorf("%s has the generic format: %s", name, prompt.GetWarnings())
				break
			}
			calls := []string{write(full), write(least)}
			if local.calls.GetBetween() != "" {
				calls = append(calls, write(least, full))
			}
			c := xgrammarCase{Name: name + ", " + choice, Tag: testkit.Must(xgrammar.Rule(prompt.GetForm(), nil)).GetStructuralTag()}
			c.Forbidden = []string{write(`{"a": "x"}`), write(`{"a": "x", "b": "y"}`), write(`{"a": "x", "b": 1, "c": "ft"}`)}
			switch choice {
			case formats.Auto:
				c.Allowed = slices.Concat(calls, []string{"Hello <b>."})
			case formats.Required:
				c.Allowed, c.Forbidden = calls, append(c.Forbidden, "Hello.")
			default:
				c.Allowed, c.Forbidden = []string{"Hello <b>."}, calls
			}
			cases = append(cases, c)
		}
	}

	check := exec.CommandContext(t.Context(), *xgrammarPython, filepath.Join("testdata", "check_tags.py"))
	check.Stdin = bytes.NewReader(testkit.Must(json.Marshal(cases)))
	if output, err := check.CombinedOutput(); err != nil {
		t.Errorf("XGrammar on %d structural tags: %v\n%s", len(cases), err, output)
	}
}

func TestShippedTemplatesKeepEveryMessage(t *testing.T) {
	histories := slices.Clone(awkwardHistories)
	random := rand.New(rand.NewPCG(1, 1))
	for range 60 {
		histories = append(histories, randomLetters(random))
	}
	chatTemplates := 0
	for name, source := range shippedTemplates(t) {
		// These are for speech and translation, and take only their own kind of message.
		if strings.HasSuffix(name, "-tts") || strings.Contains(name, "-ASR") || strings.Contains(name, "translate") {
			continue
		}
		r, err := newRenderer(shipped{source: source}, source)
		if err != nil {
			t.Logf("%s does not compile: %v", name, err)
			continue
		}
		chatTemplates++
		for _, letters := range histories {
			if err := checkHistory(r, letters); err != nil {
				t.Errorf("%s: %v", name, err)
				break
			}
		}
	}
	t.Logf("%d chat templates, with %d histories each", chatTemplates, len(histories))
}

func TestShippedTemplatesGetEarlierReasoning(t *testing.T) {
	for _, name := range []string{"Qwen3.5-4B", "GLM-4.7-Flash", "openai-gpt-oss-120b", "google-gemma-4-31B-it", "MiniMax-M2"} {
		h, _ := probeHistory("uCt")
		h[1].Reasoning = probeReasoning
		prompt, err := shippedRenderer(t, name).prompt(&batonv1.ChatRequest{Messages: h, Tools: probeTools},
			renderOptions{version: formats.Version})
		if text := strings.Join(prompt.parts, ""); err != nil || !strings.Contains(text, probeReasoning) {
			t.Errorf("%s: got %q, %v", name, text, err)
		}
	}
}

func TestShippedTemplatesFollowTheReasoningEffort(t *testing.T) {
	for _, name := range []string{"Qwen3.5-4B", "GLM-4.7-Flash", "google-gemma-4-31B-it", "deepseek-ai-DeepSeek-V3.2"} {
		for effort, reasons := range map[string]bool{"none": false, "high": true} {
			request := &batonv1.ChatRequest{Messages: history{userMessage("Hi")}, ReasoningEffort: effort}
			prompt, err := shippedRenderer(t, name).prompt(request, renderOptions{version: formats.Version})
			if err != nil || (prompt.format.GetReasoning() != nil) != reasons {
				t.Errorf("%s at %s: got %v after %q, %v", name, effort, prompt.format, prompt.parts, err)
			}
		}
	}
}

func TestShippedHarmonyIsReadAsTheModelWritesIt(t *testing.T) {
	const (
		thought = "<|channel|>analysis<|message|>why<|end|><|start|>assistant"
		args    = `<|message|>{"PROBEKEY": "a"}`
		call    = `2PROBEFIRST3{"PROBEKEY": "a"}`
	)
	r := shippedRenderer(t, "openai-gpt-oss-120b")
	for _, c := range []struct {
		text, want string
		json       bool
	}{
		{"<|channel|>final<|message|>Hi", "1Hi", false},
		{thought + "<|channel|>final<|message|>Hi", "0why1Hi", false},
		{thought + "<|channel|>commentary to=functions.PROBEFIRST <|constrain|>json" + args, "0why" + call, false},
		{" to=functions.PROBEFIRST<|channel|>commentary json" + args, call, false},
		{"<|channel|>commentary<|message|>So:<|end|><|start|>assistant<|channel|>analysis to=functions.PROBEFIRST" + args, "1So:" + call, false},
		{thought + "<|channel|>final <|constrain|>json<|message|>{}", "0why1{}", true},
		{thought + "<|channel|>commentary to=functions.PROBEFIRST json" + args, "0why" + call, true},
	} {
		request := &batonv1.ChatRequest{Messages: history{userMessage("Hi")}, Tools: probeTools, Parameters: new(batonv1.Parameters)}
		if c.json {
			request.Parameters.ResponseFormat = &batonv1.ResponseFormat{Type: formats.JSONObject}
		}
		format := testkit.Must(r.prompt(request, renderOptions{version: formats.Version})).format
		m := testkit.Must(formats.Grammar(format, request.GetParameters().GetResponseFormat())).Matcher()
		if !m.Fits(c.text) {
			t.Errorf("the grammar forbids %q", c.text)
		}
		if c.json && m.Fits(harmony.GetOpen()+"{}") {
			t.Error("JSON output can end inside the reasoning")
		}
		got := ""
		for _, part := range splitIn(format, c.text, 1) {
			got += string(rune('0'+part.Kind)) + part.Text
		}
		if got != c.want {
			t.Errorf("%q: got %q", c.text, got)
		}
	}
}

// oneTokenTags has each tag of the generic format as one token, as Qwen's vocabulary does.
type oneTokenTags struct{ behindServer }

func (s oneTokenTags) Tokenize(ctx context.Context, text string, addBOS bool) ([]int32, error) {
	if slices.Contains(genericTags, text) {
		return []int32{1}, nil
	}
	return s.behindServer.Tokenize(ctx, text, addBOS)
}

func TestShippedTemplatesShowTheGenericFormatUnescapedBehindAServer(t *testing.T) {
	external := testkit.Must(NewExternal(t.Context(), oneTokenTags{behindServer{shippedRenderer(t, "Qwen3.5-4B").template}}))
	chat := &batonv1.ChatRequest{Messages: history{userMessage("Hi")}, Tools: []*batonv1.Tool{{Name: "f", Parameters: `{"type": "object"}`}}}
	prompt := testkit.Must(external.Tokenize(t.Context(), &batonv1.TokenizeRequest{Chat: chat, FormatVersion: formats.Version}))
	testkit.WantText(t, string(prompt.GetTokenIds()), genericExample)
}
