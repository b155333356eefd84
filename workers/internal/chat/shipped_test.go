//go:build templates

package chat

import (
	"flag"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	batonv1 "github.com/baton/baton/proto/baton/v1"
	"github.com/baton/baton/services/output/formats"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers/engine"
)

var templatesDir = flag.String("templates", "", "llama.cpp's folder models/templates")

// shippedEnds are the tokens that end generation in the models of those templates.
var shippedEnds = strings.Fields(`</s> <|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|return|> <|call|> <|calls|> <|flush|> <end_of_turn>
	<turn|> <|tool_response> <｜end▁of▁sentence｜> <|end_of_text|> <|endoftext|> <|ifm|im_end|> <|END_OF_TURN_TOKEN|> <seed:eos> [e~[
	<end_of_sentence> <SPECIAL_12> <|end_of_msg|> <|role_end|> </assistant> <｜hy_eos:opensource｜> <|content_model_end_sampling|> <sep>
	<|assistant_end|> <|message_sep|> <|observation|>`)

// shipped stands in for the vocabulary of a template's model: every tag in the template is a control token.
type shipped struct {
	engine.Vocabulary
	source string
}

func (shipped) IsEnd(token int32) bool        { return int(token) < len(shippedEnds) }
func (shipped) ChatFormat() engine.ChatFormat { return engine.ChatFormat{BOS: "<s>", EOS: "</s>"} }
func (s shipped) Specials() (specials []engine.Special) {
	for i, text := range slices.Concat(shippedEnds, tagPattern.FindAllString(s.source, -1)) {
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
			err = checkOwnCalls(r, shippedEnds)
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
		prompt, err := shippedRenderer(t, name).prompt(&batonv1.ChatRequest{Messages: h, Tools: probeTools}, formats.Version)
		if text := strings.Join(prompt.parts, ""); err != nil || !strings.Contains(text, probeReasoning) {
			t.Errorf("%s: got %q, %v", name, text, err)
		}
	}
}

func TestShippedTemplatesFollowTheReasoningEffort(t *testing.T) {
	for _, name := range []string{"Qwen3.5-4B", "GLM-4.7-Flash", "google-gemma-4-31B-it", "deepseek-ai-DeepSeek-V3.2"} {
		for effort, reasons := range map[string]bool{"none": false, "high": true} {
			request := &batonv1.ChatRequest{Messages: history{userMessage("Hi")}, ReasoningEffort: effort}
			prompt, err := shippedRenderer(t, name).prompt(request, formats.Version)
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
		format := testkit.Must(r.prompt(request, formats.Version)).format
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
