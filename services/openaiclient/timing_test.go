package openaiclient

import (
	"fmt"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/baton/baton/services/testkit"
)

func TestOnlyTokensAreTimed(t *testing.T) {
	const (
		role  = `data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}` + "\n\n"
		token = `data: {"choices": [{"delta": {"content": "a"}, "finish_reason": null}], "error": null}` + "\n\n"
		blank = `data: {"choices": [{"text": ""}]}` + "\n\n"
		text  = `data: {"choices": [{"text": "a"}]}` + "\n\n"
		end   = `data: {"choices": [{"text": "", "finish_reason": "length"}]}` + "\n\n"
		done  = "data: [DONE]\n\n"
	)
	usage := func(tokens int) string {
		return fmt.Sprintf(`data: {"choices": [], "usage": {"completion_tokens": %d}}`+"\n\n", tokens)
	}
	for want, events := range map[string][]string{
		"[3s 4s 6s]": {
			role, ": keep-alive\n", `data:{"choices": [{"delta": {"reasoning_content": "hm"}}]}` + "\r\n\r\n", token,
			`data: {"choices": [], "usage": {}}` + "\n\n", `data: {"choices": [{"delta": {"tool_calls": [{}]}}]}` + "\n\n", done,
		},
		"[2s]":       {role, `data: {"choices": [{"delta": {}, "finish_reason": "stop"}], "baton": {}}` + "\n\n", done},
		"[2s 3s]":    {blank, text, text, end, usage(2), done},
		"[1s 2s 3s]": {blank, blank, text, end, usage(3), done},
		"[2s 3s 4s]": {role, token, token, token, usage(9), done},
	} {
		synctest.Test(t, func(t *testing.T) {
			from, to := io.Pipe()
			go func() {
				for _, event := range events {
					time.Sleep(time.Second)
					_, _ = io.WriteString(to, event)
				}
			}()
			began := time.Now()
			var got []time.Duration
			for _, at := range testkit.Must(timeChunks(NewEvents(from, defaultMaxBytes), nil)).Chunks {
				got = append(got, at.Sub(began))
			}
			if fmt.Sprint(got) != want {
				t.Errorf("tokens came at %s, want %s", got, want)
			}
		})
	}
}
