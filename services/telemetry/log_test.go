package telemetry

import (
	"bytes"
	"io"
	"testing"
	"testing/synctest"
)

func TestALogThatNobodyReadsHoldsUpNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const lines = 10_000
		line := append(bytes.Repeat([]byte("x"), 999), '\n')
		dropped := 0
		reader, writer := io.Pipe()
		q := NewLogQueue(writer, func(count int) { dropped += count })
		for range lines {
			_, _ = q.Write(line)
		}
		q.Close()
		go func() {
			<-q.ended
			_ = writer.Close()
		}()
		read, err := io.ReadAll(reader)
		if whole := bytes.Count(read, line); err != nil || dropped == 0 || whole+dropped != lines || len(read) != whole*len(line) {
			t.Errorf("%d bytes were read and %d lines dropped; %v", len(read), dropped, err)
		}
	})
}
