package session

import batonv1 "github.com/baton/baton/proto/baton/v1"

// maxTokensInMessage keeps a message small, even if each token has log probabilities.
const maxTokensInMessage = 256

// outgoing is a message that waits to be sent.
type outgoing struct {
	message *batonv1.DecodeResponse
	// mayJoinNext is set for a token that gets the flag More, which says that its choice's next token is right behind it.
	mayJoinNext bool
}

func countFinishes(messages []outgoing) (count int) {
	for _, out := range messages {
		if out.message.GetToken().GetFinishReason() != batonv1.FinishReason_FINISH_REASON_UNSPECIFIED {
			count++
		}
	}
	return count
}

func markMore(messages []outgoing) {
	for i, out := range messages {
		if out.mayJoinNext && i+1 < len(messages) {
			token, next := out.message.GetToken(), messages[i+1].message.GetToken()
			token.More = next != nil && next.GetIndex() == token.GetIndex()
		}
	}
}

// nextMessage returns the first message, or one for all the tokens at the front if the gateway accepts that.
// used is how many of the messages it stands for.
func nextMessage(messages []outgoing, acceptsTokens bool) (message *batonv1.DecodeResponse, used int) {
	for used < min(len(messages), maxTokensInMessage) && messages[used].message.GetToken() != nil {
		used++
	}
	if !acceptsTokens || used < 2 {
		return messages[0].message, 1
	}
	tokens := make([]*batonv1.Token, used)
	for i := range tokens {
		tokens[i] = messages[i].message.GetToken()
	}
	return &batonv1.DecodeResponse{Kind: &batonv1.DecodeResponse_Tokens{Tokens: &batonv1.Tokens{Tokens: tokens}}}, used
}
