//go:build clients

package inprocess

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
)

type tab struct {
	t   *testing.T
	ctx context.Context
}

func (b tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	check(b.t, chromedp.Do(b.ctx, steps...))
}

func (b tab) eval(expression string) string {
	return testkit.Must(chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")")))
}

// await waits for what is visible of an element to have all the parts.
func (b tab) await(selector string, parts ...string) {
	b.t.Helper()
	for _, part := range parts {
		testkit.Eventually(b.t, selector+" shows "+part, func() bool {
			const visibleText = `[...document.querySelectorAll(%q)].filter(e => e.checkVisibility()).map(e => e.innerText ?? e.textContent)`
			return strings.Contains(b.eval(fmt.Sprintf(visibleText, selector)), part)
		})
	}
}

// openDuringRedraw opens the first request after a control has asked for new figures and before they come, and waits for the new list.
func (b tab) openDuringRedraw(control string) {
	b.t.Helper()
	b.eval(`(window.old = requests.firstChild, old.open = false, ` + control + `, old.open = true)`)
	testkit.Eventually(b.t, "the list is drawn again", func() bool { return b.eval("old.isConnected") == "false" })
}

func TestClientConsoleNamesTheSlowStage(t *testing.T) {
	b := tab{t, testkit.Browser(t)}
	seen := map[string]bool{}
	for place, stage := range stageOfPlace {
		if !seen[stage] {
			seen[stage] = true
			// The delay is twice the default TTFT objective.
			b.do(chromedp.Navigate(withDelay(t, place, 2*time.Second).url))
			b.await("#stage", strings.ReplaceAll(stage, "_", " "))
			b.await("#ttft", "objective missed")
		}
	}
}

func TestClientConsoleFromItsKeyToAnAnswer(t *testing.T) {
	const markup = `<img src=x onerror="document.title='run'">`
	c := newCluster(t, "", gateway.Config{Keys: []gateway.Key{{Secret: "client"}, {Secret: "sesame", Operator: true}}})
	w := c.add(workers.Config{Role: roles.Decode, ID: "id" + markup, Model: "model" + markup}, tiny(t))
	b := tab{t, testkit.Browser(t)}
	css := func(selector string) chromedp.CSS { return chromedp.CSS(selector) }
	b.do(chromedp.Navigate(c.url))
	b.await("#refusal", "--operator-key")
	b.do(chromedp.SendKeys(css("#key"), "client\r"))
	b.await("#refusal", "needs an operator key")
	b.do(chromedp.SendKeys(css("#key"), "sesame\r"))
	b.await("#verdict", "No first token")
	b.await("#workers", "id"+markup, "model"+markup, "decode", "CPU")

	w.say(markup)
	b.do(chromedp.SendKeys(css("#prompt"), "Hello\r"))
	b.await("#answer", markup)
	b.await("#account", "First token after", "first step", "Gaps between tokens")
	b.await("#ttft", "1 request", "p99")
	b.await("#itl", fmt.Sprint(len(markup), " gaps"))
	b.await("#requests summary", "id"+markup)
	for _, control := range []string{`slowest.click()`, `recent.click()`, `filters.dispatchEvent(new Event("change"))`} {
		b.openDuringRedraw(control)
		parts := b.eval(`["details[open]", ".waterfall i", ".strip rect"].map(part => requests.querySelectorAll(part).length)`)
		if parts != fmt.Sprint("1,6,", len(markup)) {
			t.Errorf("after %s the open requests, their stages and their gaps number %s", control, parts)
		}
	}
	b.do(chromedp.Click(css("#slowest")))
	b.await("[aria-pressed=true]", "Slowest")

	const background = "getComputedStyle(document.body).backgroundColor"
	before := b.eval(background)
	b.do(chromedp.Click(css("#theme")))
	if b.eval(background) == before {
		t.Error("the theme did not change")
	}
	page := b.eval(`[document.title, document.images.length,
		performance.getEntriesByType("resource").filter(r => !r.name.startsWith(origin))]`)
	if page != "Baton,1," {
		t.Errorf("the title, the images and the foreign resources are %s", page)
	}
	c.stop()
	b.await("#state", "does not answer")
}
