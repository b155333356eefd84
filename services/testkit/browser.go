//go:build clients

package testkit

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
)

// Browser returns a tab of a headless Chromium that reaches only loopback.
func Browser(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	ctx, closeBrowser := chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.DisableGPU, chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))...)
	t.Cleanup(closeBrowser)
	ctx, closeTab := chromedp.NewContext(ctx)
	t.Cleanup(closeTab)
	return ctx
}

// Tab drives one page of a Browser. Its methods fail the test on an error.
type Tab struct {
	t   testing.TB
	ctx context.Context
}

// OpenTab opens a page in a new browser, in a desktop's window.
func OpenTab(t testing.TB, url string) Tab {
	b := Tab{t, Browser(t)}
	b.Do(chromedp.EmulateViewport(1280, 900), chromedp.Navigate(url))
	return b
}

// Do runs actions in order.
func (b Tab) Do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	Check(b.t, chromedp.Do(b.ctx, steps...))
}

// Eval returns the value of a JavaScript expression as a string.
func (b Tab) Eval(expression string) string {
	return Must(chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")")))
}

// Until waits for a JavaScript expression to be true. An error counts as false, since the page may be loading.
func (b Tab) Until(expression string) {
	b.t.Helper()
	Eventually(b.t, expression, func() bool {
		holds, err := chromedp.Run(b.ctx, chromedp.Evaluate[bool]("Boolean("+expression+")"))
		return err == nil && holds
	})
}

// Await waits until the visible elements that match a selector have shown each of the parts.
func (b Tab) Await(selector string, parts ...string) {
	b.t.Helper()
	const visibleText = `String([...document.querySelectorAll(%q)].filter(e => e.checkVisibility()).map(e => e.innerText ?? e.textContent))`
	shown := ""
	defer func() {
		if b.t.Failed() {
			b.t.Logf("%s last showed: %s", selector, shown)
		}
	}()
	for _, part := range parts {
		Eventually(b.t, selector+" shows "+part, func() bool {
			text, err := chromedp.Run(b.ctx, chromedp.Evaluate[string](fmt.Sprintf(visibleText, selector)))
			if err == nil {
				shown = text
			}
			return strings.Contains(text, part)
		})
	}
}

// WantFits fails the test if a visible element reaches beyond the window's sides, or has content that must be scrolled to sideways.
func (b Tab) WantFits() {
	b.t.Helper()
	b.Until(`![...document.querySelectorAll("body *")].some(e => e.checkVisibility() && (e.getBoundingClientRect().right > innerWidth ||
		getComputedStyle(e).overflowX === "auto" && e.scrollWidth > e.clientWidth))`)
}
