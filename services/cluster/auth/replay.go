package auth

import "slices"

// A sealed message's nonce is its sender's id and then its number, so replays are told without a clock. The last release drew the whole
// nonce at random, which makes each of its messages the only one of its sender.
type senderID [16]byte

const (
	// reorderWindow is how many of a sender's messages may overtake one, since its goroutines seal and publish without a common lock.
	reorderWindow = 128
	// generationSenders is how many senders are remembered at least. Twice as many are at most.
	generationSenders = 8 << 10
)

// ReplayFilter remembers the messages of one subscription. The zero value has seen none. It is for one goroutine.
type ReplayFilter struct {
	// current and previous have the numbers of each sender's latest messages, sorted. A sender moves to current with each message.
	current, previous map[senderID][]uint64
}

// add reports whether a message is new.
func (f *ReplayFilter) add(sender senderID, number uint64) bool {
	numbers, isCurrent := f.current[sender]
	if !isCurrent {
		numbers = f.previous[sender]
	}
	at, seen := slices.BinarySearch(numbers, number)
	tooOld := at == 0 && len(numbers) == reorderWindow
	if seen || tooOld {
		return false
	}
	numbers = slices.Insert(numbers, at, number)
	if len(numbers) > reorderWindow {
		numbers = slices.Delete(numbers, 0, 1)
	}
	if f.current == nil || !isCurrent && len(f.current) >= generationSenders {
		f.previous = f.current
		f.current = map[senderID][]uint64{}
	}
	f.current[sender] = numbers
	return true
}
