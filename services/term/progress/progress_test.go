package progress

import (
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

type screen struct {
	mu   sync.Mutex
	text string
}

func (s *screen) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.text += string(p)
	return len(p), nil
}

// after lets fake time pass, and returns all that has been shown.
func (s *screen) after(d time.Duration) string {
	<-time.After(d)
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text
}

func TestNothingIsDrawnAfterATaskEnds(t *testing.T) {
	for _, terminal := range []bool{true, false} {
		for _, total := range []int64{-1, 0, 50, 100} {
			synctest.Test(t, func(t *testing.T) {
				s := new(screen)
				task := Display{out: s, terminal: terminal}.Start("Working", 0, total)
				s.after(time.Minute)
				_, _ = task.Write(make([]byte, 50))
				task.End()
				shown := s.after(0)
				if !strings.Contains(shown, "Working") || !strings.HasSuffix(shown, "\n") || s.after(time.Minute) != shown {
					t.Errorf("terminal %t, total %d: it showed %.200q, and then %.200q", terminal, total, shown, s.after(0)[len(shown):])
				}
				showsHalf := strings.Contains(shown, "50%") && !strings.Contains(shown, "100%")
				if total == 100 && !showsHalf || !terminal && strings.Contains(shown, "\r") {
					t.Errorf("terminal %t, total %d: it showed %q", terminal, total, shown)
				}
			})
		}
	}
}
