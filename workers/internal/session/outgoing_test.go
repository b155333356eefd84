package session

import (
	"slices"
	"testing"

	batonv1 "github.com/baton/baton/proto/baton/v1"
)

func TestReadyTokensShareAMessageOnlyForAGatewayThatAcceptsIt(t *testing.T) {
	token := outgoing{message: tokenMessage(&batonv1.Token{})}
	saved := outgoing{message: &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Saved{}}}
	for name, c := range map[string]struct {
		messages []outgoing
		accepts  bool
		want     []int
	}{
		"other messages keep their place": {[]outgoing{token, token, saved, token}, true, []int{2, 1, 1}},
		"a message is bounded":            {slices.Repeat([]outgoing{token}, maxTokensInMessage+2), true, []int{maxTokensInMessage, 2}},
		"an older gateway":                {[]outgoing{token, token}, false, []int{1, 1}},
	} {
		var got []int
		for messages := c.messages; len(messages) > 0; {
			message, used := nextMessage(messages, c.accepts)
			got = append(got, max(1, len(message.GetTokens().GetTokens())))
			messages = messages[used:]
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: the messages have %v tokens, want %v", name, got, c.want)
		}
	}
}
