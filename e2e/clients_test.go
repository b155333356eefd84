//go:build clients

package e2e

import (
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/baton/baton/services/testkit"
)

// These tests need the programs that need_clients in .ci/tools.sh installs.

func TestClientExamples(t *testing.T) {
	const examples = "../docs/examples/"
	pages := httptest.NewServer(http.FileServer(http.Dir(examples)))
	defer pages.Close()
	// At this interval every client gets keep-alives before its first token, and must skip them.
	upForClients(t, "--cors-origin", pages.URL, "--keep-alive=10ms")
	t.Setenv("PYTHONPATH", "../proto")
	t.Setenv("PYTHONDONTWRITEBYTECODE", "1")
	for command, want := range map[string][]string{
		"sh curl.sh":            {`"content":"The capital of Japan is Tokyo`, `"FINISH_REASON_STOP"`},
		"sh grpcurl.sh":         {`"text": " Tokyo"`, `"route": "split"`},
		"python python_grpc.py": {"is Tokyo", "TTFT: "},
		"python voice.py":       {"is Tokyo", "TTFT from the commit: "},
		"python openai_sdk.py":  {"is Tokyo", "Place(city='Tokyo')", "get_weather Place(city='Paris"},
	} {
		program, file, _ := strings.Cut(command, " ")
		testkit.WantText(t, launch(t, exec.CommandContext(t.Context(), program, examples+file)).wantExit(0), want...)
	}

	ctx := testkit.Browser(t)
	check(t, chromedp.Do(ctx, chromedp.Navigate(pages.URL+"/browser.html#key=sesame&http="+os.Getenv("BATON_HTTP"))))
	answer := testkit.Must(chromedp.Run(ctx, chromedp.Text(chromedp.CSS(".done"))))
	if !strings.HasPrefix(answer, "The capital of Japan is Tokyo") || strings.Contains(answer, "Error") {
		t.Errorf("the page shows %q", answer)
	}
}

func TestClientBrowserShowsTheReportOfPlan(t *testing.T) {
	out := t.TempDir()
	start(t, "plan", "--gpu-count=2", "--gpu-type=h100", "--input-tokens=4096", "--requests=200", "--out", out).wantExit(0)
	tab := testkit.OpenTab(t, "file://"+filepath.Join(out, "report.html"))
	tab.Await("body", "on 2 × h100", "limited by")
	tab.Until(`document.images.length > 0 && [...document.images].every(chart => chart.naturalWidth > 0)`)
	tab.Do(chromedp.EmulateViewport(390, 800))
	tab.Until(`document.documentElement.scrollWidth <= innerWidth`)
}

func TestClientShellsComplete(t *testing.T) {
	t.Setenv("PATH", filepath.Dir(binary())+string(os.PathListSeparator)+os.Getenv("PATH"))
	for shell, script := range map[string]string{
		"bash": `source <(baton completion bash); COMP_WORDS=(baton up --split n); COMP_CWORD=3; _baton baton; echo "${COMPREPLY[@]}"`,
		// zsh runs compadd only inside its line editor.
		"zsh":  `compdef() {}; compadd() { print ${(P)2} }; source <(baton completion zsh); words=(baton up --split n); CURRENT=4; _baton`,
		"fish": `baton completion fish | source; complete -C 'baton up --split n'`,
	} {
		if got := launch(t, exec.CommandContext(t.Context(), shell, "-c", script)).wantExit(0); strings.TrimSpace(got) != "never" {
			t.Errorf("%s suggests %q", shell, got)
		}
	}
}
