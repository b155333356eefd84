//go:build clients

package inprocess

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"

	"github.com/baton/baton/gateway"
	"github.com/baton/baton/services/cluster/roles"
	"github.com/baton/baton/services/policy"
	"github.com/baton/baton/services/testkit"
	"github.com/baton/baton/workers"
	"github.com/baton/baton/workers/engine"
	"github.com/baton/baton/workers/engine/sim"
)

// patient is an objective that even a loaded machine meets.
var patient = policy.Objective{TTFT: testkit.Patience, ITL: testkit.Patience}

func click(selector string) chromedp.Action[chromedp.Void] {
	return chromedp.Click(chromedp.CSS(selector))
}

func typeIn(selector, text string) chromedp.Action[chromedp.Void] {
	return chromedp.SendKeys(chromedp.CSS(selector), text)
}

func choose(b testkit.Tab, id, value string) {
	b.Eval(fmt.Sprintf(`(e => (e.value = %q, e.dispatchEvent(new Event("change"))))(document.getElementById(%q))`, value, id))
}

// awaitRows waits until the list has exactly these requests.
func awaitRows(b testkit.Tab, ids string) {
	b.Until(fmt.Sprintf(`String([...document.querySelectorAll("#requests summary .id")].map(e => e.textContent)) === %q`, ids))
}

// middleOf scrolls to an element, and returns its place in the window.
func middleOf(b testkit.Tab, selector string) (x, y float64) {
	b.Eval(fmt.Sprintf(`(window.target = document.querySelector(%q)).scrollIntoView({block: "center"})`, selector))
	at := func(axis, size string) float64 {
		return testkit.Must(strconv.ParseFloat(b.Eval(`(r => r.`+axis+` + r.`+size+` / 2)(target.getBoundingClientRect())`), 64))
	}
	return at("x", "width"), at("y", "height")
}

// askAs sends a short request with an id, a key and a class, and does not mind whether it fails.
func (c *cluster) askAs(id, key, class string) {
	c.header = http.Header{"X-Request-Id": {id}}
	c.send(http.MethodPost, "/v1/completions", `{"prompt": "abc", "max_tokens": 5, "ignore_eos": true, "service_tier": "`+class+`"}`, key)
}

func newConsoleCluster(t *testing.T, config gateway.Config, model string) (*cluster, *worker) {
	if config.Objectives == nil {
		config.Objectives = policy.Objectives{policy.Interactive: patient}
	}
	c := newCluster(t, "", config)
	return c, c.addSim(workers.Config{Role: roles.Decode, Model: model}, sim.Config{Speed: 50})
}

func TestClientConsoleNamesTheSlowStage(t *testing.T) {
	b := testkit.OpenTab(t, "about:blank")
	seen := map[string]bool{}
	for place, stage := range stageOfPlace {
		if !seen[stage] {
			seen[stage] = true
			// The delay is twice the default TTFT objective.
			b.Do(chromedp.Navigate(withDelay(t, place, 2*time.Second).url))
			b.Await("#stage", strings.ReplaceAll(stage, "_", " "))
			b.Await("#ttft", "objective missed")
		}
	}
}

func TestClientConsoleFromItsKeyToAnAnswer(t *testing.T) {
	const markup = `<img src=x onerror="document.title='run'">`
	c := newCluster(t, "", gateway.Config{
		Keys: []gateway.Key{{Secret: "client"}, {Secret: "sesame", Operator: true}}, Objectives: policy.Objectives{policy.Interactive: patient},
	})
	w := c.add(workers.Config{Role: roles.Decode, ID: "id" + markup, Model: "model" + markup}, tiny(t))
	b := testkit.OpenTab(t, c.url)
	b.Await("#refusal", "--operator-key")
	b.Do(typeIn("#secret", "client\r"))
	b.Await("#refusal", "needs an operator key")
	b.Do(typeIn("#secret", "sesame\r"))
	b.Await("#verdict", "No first token", "curl '"+c.url+"/v1/chat/completions'", "Authorization: Bearer", `title='\''run'\''`)
	b.Await("#workers", "id"+markup, "model"+markup, "decode", "CPU")

	w.say(markup)
	b.Do(typeIn("#prompt", "Hello\r"))
	b.Await("#answer", markup)
	b.Await("#account", "First token after", "first step", "Gaps between tokens")
	b.Await("#verdict", "Every objective holds")
	b.Await("#diagnosis", "needs no change")
	b.Await("#ttft", "1 request", "p99")
	b.Await("#itl", fmt.Sprint(len(markup), " gaps"))
	b.Await("#requests summary", "id"+markup)
	b.Do(click("#requests summary"), click("#slowest"))
	b.Await("[aria-pressed=true]", "Slowest")
	b.Until(fmt.Sprintf(`String(["details[open]", ".waterfall i", ".strip rect"].map(part => requests.querySelectorAll(part).length))
		=== "1,6,%d"`, len(markup)))

	const background = "getComputedStyle(document.body).backgroundColor"
	before := b.Eval(background)
	b.Do(click("#theme"))
	if b.Eval(background) == before {
		t.Error("the theme did not change")
	}
	page := b.Eval(`[document.title, document.images.length,
		performance.getEntriesByType("resource").filter(r => !r.name.startsWith(origin))]`)
	if page != "Baton,1," {
		t.Errorf("the title, the images and the foreign resources are %s", page)
	}
	b.Do(click("#sign-out"))
	b.Await("#refusal", "--operator-key")
	b.Until(`!sessionStorage.getItem("key") && !document.body.textContent.includes("onerror")`)
}

func TestClientConsoleKeepsAnOverloadInItsWindow(t *testing.T) {
	const choices, slowSteps, calmSteps = 16, 75, 1100
	objectives := policy.Objectives{policy.Interactive: {TTFT: time.Minute, ITL: 20 * time.Millisecond}}
	c, w := newConsoleCluster(t, gateway.Config{Objectives: objectives}, "")
	generate := func(gaps int) {
		c.post("/v1/completions", fmt.Sprintf(`{"prompt": "abc", "n": %d, "max_tokens": %d, "ignore_eos": true}`, choices, gaps+1))
	}
	w.set(hooks{compute: func(context.Context, []engine.Span) error {
		time.Sleep(30 * time.Millisecond)
		return nil
	}})
	generate(slowSteps)
	w.set(hooks{})
	generate(calmSteps)

	b := testkit.OpenTab(t, c.url+"?window=900")
	b.Await("#itl", "18,800 gaps", "objective missed")
	b.Await("#verdict", "Trouble in the last 15 minutes", "misses its ITL objective")
	b.Await("#timeline text", "TTFT, interactive", "ITL, interactive", "Requests", "Errors")
	b.Until(`["TTFT", "ITL"].every(name => timeline.querySelector("[data-id^=" + name + "] .dots").getAttribute("d"))`)
	b.Until(`timeline.querySelector("[data-id=Requests] rect[data-tone]") && !timeline.querySelector("[data-id=Errors] rect[data-tone]")`)
}

func TestClientConsoleCountsAndFindsEveryOutcome(t *testing.T) {
	c, w := newConsoleCluster(t, gateway.Config{
		Keys: []gateway.Key{
			{Secret: "sesame", Name: "ops", Operator: true}, {Secret: "limited", Name: "trial", Limits: gateway.Limits{RequestsPerMinute: 1}},
		},
		Objectives: policy.Objectives{policy.Interactive: patient, policy.Realtime: {TTFT: time.Microsecond}},
	}, "")
	b := testkit.OpenTab(t, c.url)
	b.Do(typeIn("#secret", "sesame\r"))
	c.askAs("fine", "limited", "interactive")
	b.Await("#verdict", "Every objective holds")

	c.askAs("urgent", "sesame", "realtime")
	c.askAs("too-many", "limited", "interactive")
	w.set(failAt(5))
	c.askAs("broken", "sesame", "interactive")
	w.set(hooks{})
	for i := range 30 {
		c.askAs(fmt.Sprint("later-", i), "sesame", "interactive")
	}
	b.Await("#verdict", "Trouble", "1 of 34 requests failed", "1 of 34 requests refused", "realtime class of tiny misses its TTFT")
	b.Await("#ttft", "realtime", "objective missed")
	b.Until(`timeline.querySelectorAll("[data-id=Errors] rect[data-tone]").length === 2`)
	b.Await("#usage", "ops", "32", "trial")
	b.Await("#kept", "Showing 20 of 34 requests", "remembers every request that ended since")
	b.Do(click("#more"))
	b.Await("#kept", "Showing 34 of 34")

	b.Do(click("#verdict li a"))
	awaitRows(b, "broken")
	choose(b, "outcome", "")
	choose(b, "key", "trial")
	awaitRows(b, "too-many,fine")
	choose(b, "outcome", "refused")
	choose(b, "window", "60")
	b.Do(chromedp.Reload())
	awaitRows(b, "too-many")
	if got := b.Eval(`[location.search, key.value, outcome.value]`); got != "?window=60&key=trial&outcome=refused,trial,refused" {
		t.Errorf("the URL and the menus are %s", got)
	}
	b.Eval("history.go(-2)")
	awaitRows(b, "too-many,fine")

	b.Do(typeIn("#request", " broken"))
	awaitRows(b, "broken")
	b.Await("#requests .detail", "Error", "decode on decode failed")
	b.Do(chromedp.Navigate(b.Eval(`requests.querySelector(".detail a").href`)))
	b.Await("#requests .detail", "decode on decode failed")
	b.Do(chromedp.Navigate(c.url + "?request=none&window=7&class=gold"))
	b.Await("#requests", "No finished request that this gateway remembers")
}

func TestClientConsoleShowsWhatHappensToWorkers(t *testing.T) {
	c := newCluster(t, "", gateway.Config{})
	all := c.addDecoders(3, workers.Config{})
	b := testkit.OpenTab(t, c.url)
	strikeAtSteps(all, harms["a frozen link"], 5)
	c.header = http.Header{"X-Request-Id": {"traveller"}}
	c.post("/v1/completions", `{"prompt": "abc", "max_tokens": 50, "ignore_eos": true}`)
	b.Await("#events", "unresponsive", "frozen or cut off", "1 moved")
	b.Await("#workers", "Unresponsive at")
	b.Await("#verdict", "stopped answering")
	b.Until(`timeline.querySelector("rect[data-kind=unresponsive]")`)
	b.Do(click("#events summary"), click("#events a"))
	b.Await("#requests .detail", "traveller", "Moved from")
	for _, w := range all {
		w.link.Set(testkit.Sound)
	}

	borrowing := newBorrowing(t, greedy(seeded(1000), 1500))
	b.Do(chromedp.Navigate(borrowing.url))
	b.Await("#events", "prefill", "borrowed", "it took streams")
	borrowing.resume()
	b.Await("#events", "1 moved")
	b.Until(`timeline.querySelector("rect[data-kind=borrowed]")`)
}

func TestClientConsoleHoldsStillAndFitsAPhone(t *testing.T) {
	c, w := newConsoleCluster(t, gateway.Config{}, "")
	b := testkit.OpenTab(t, c.url)
	c.askAs("first", "", "interactive")
	awaitRows(b, "first")

	b.Do(chromedp.Focus(chromedp.CSS("#outcome")), chromedp.KeyEvent("\t"))
	b.Until(`document.activeElement.matches("#requests summary")`)
	c.askAs("second", "", "interactive")
	b.Await("#ttft", "2 requests")
	b.Until(`document.activeElement.matches("#requests summary") && held.hasAttribute("data-held")`)
	awaitRows(b, "first")

	// A link in a card that changes keeps its focus too.
	b.Do(chromedp.Focus(chromedp.CSS("#usage a")))
	awaitRows(b, "second,first")
	x, y := middleOf(b, "#requests summary")
	b.Do(chromedp.MouseEvent(input.DispatchMouseEventTypeMouseMoved, x, y))
	c.askAs("third", "", "interactive")
	b.Await("#ttft", "3 requests")
	b.Until(fmt.Sprintf(`document.elementFromPoint(%f, %f).closest("summary") === target && document.activeElement.matches("#usage a")`, x, y))
	awaitRows(b, "second,first")
	b.Do(chromedp.MouseEvent(input.DispatchMouseEventTypeMouseMoved, 1, 1))
	awaitRows(b, "third,second,first")

	// The reports take the stages' colours in this order from Okabe and Ito's palette.
	const reportColours = "rgb(0, 114, 178),rgb(230, 159, 0),rgb(0, 158, 115),rgb(213, 94, 0),rgb(204, 121, 167),rgb(86, 180, 233)"
	if got := b.Eval(`[...diagnosis.querySelectorAll(".bar i")].map(e => getComputedStyle(e).backgroundColor)`); got != reportColours {
		t.Errorf("the stages' colours are %s", got)
	}

	held := w.holdAt(0)
	b.Do(typeIn("#prompt", "Hello"))
	x, y = middleOf(b, "#send")
	b.Do(chromedp.MouseClickXY(x, y))
	held.await(t)
	b.Do(chromedp.MouseClickXY(x, y, chromedp.ClickCount(2)))
	held.open()
	b.Await("#account", "First token after")
	b.Await("#ttft", "4 requests")

	b.Do(click("#requests summary"))
	for _, width := range []int64{390, 820, 1020} {
		b.Do(chromedp.EmulateViewport(width, 800))
		b.Await("#requests [data-label=TTFT]", " ms")
		b.WantFits()
	}
}

func TestClientConsoleFollowsAGatewayThroughOutagesAndRestarts(t *testing.T) {
	// The proxy gives one gateway after the other the same address.
	var current atomic.Pointer[cluster]
	proxy := httptest.NewServer(&httputil.ReverseProxy{
		Rewrite:      func(r *httputil.ProxyRequest) { r.SetURL(testkit.Must(url.Parse(current.Load().url))) },
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
	})
	t.Cleanup(proxy.Close)
	start := func(config gateway.Config, model string) *worker {
		c, w := newConsoleCluster(t, config, model)
		current.Store(c)
		return w
	}
	w := start(gateway.Config{}, "old")
	b := testkit.OpenTab(t, proxy.URL+"?model=old")
	current.Load().askAs("fine", "", "interactive")
	b.Await("#verdict", "Every objective holds")
	current.Load().remove(w)
	b.Await("#verdict", "Trouble", "No worker can serve old")
	b.Do(typeIn("#prompt", "Hello\r"))
	b.Await("#account .bad", "no decode worker")

	current.Load().stop()
	b.Await("#state", "does not answer", "These figures are from", "s ago")
	b.Await("#verdict", "health is unknown")
	b.Until(`getComputedStyle(ttft).opacity < 1`)

	start(gateway.Config{Keys: []gateway.Key{{Secret: "sesame", Operator: true}}}, "new")
	b.Await("#refusal", "This gateway has keys")
	start(gateway.Config{}, "new")
	b.Await("#verdict", "old has no worker and no request")
	b.Until(`login.hidden && !state.textContent && !account.textContent && getComputedStyle(ttft).opacity == 1`)
	b.Do(typeIn("#prompt", "\r"))
	b.Await("#account", "new, interactive")
	b.Do(click("#verdict p a"))
	b.Until(`String([...model.options].map(o => o.value)) === ",new"`)
}
