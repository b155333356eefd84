package gateway

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/baton/baton/gateway/internal/keys"
	"github.com/baton/baton/services/testkit"
)

const writeLimit = time.Minute

// pipeListener makes connections that have no buffer, and that a synctest bubble can wait on.
type pipeListener struct {
	accepted chan net.Conn
	close    func()
}

func (l pipeListener) Addr() net.Addr { return new(net.UnixAddr) }

func (l pipeListener) Accept() (net.Conn, error) {
	conn, ok := <-l.accepted
	if !ok {
		return nil, net.ErrClosed
	}
	return conn, nil
}

func (l pipeListener) Close() error {
	l.close()
	return nil
}

func (l pipeListener) dial(context.Context, string, string) (net.Conn, error) {
	client, server := net.Pipe()
	l.accepted <- server
	return client, nil
}

// overEachProtocol serves the handler behind the guard, and gives check the body of a reply. It runs with a fake clock.
func overEachProtocol(t *testing.T, handler func(http.ResponseWriter) error, check func(t *testing.T, body io.Reader, ended <-chan error)) {
	for _, http2 := range []bool{false, true} {
		protocols := new(http.Protocols)
		protocols.SetHTTP1(!http2)
		protocols.SetUnencryptedHTTP2(http2)
		t.Run(protocols.String(), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				accepted := make(chan net.Conn)
				listener := pipeListener{accepted: accepted, close: sync.OnceFunc(func() { close(accepted) })}
				ended := make(chan error, 1)
				g := guard{ring: keys.NewRing(nil, Limits{}), timeouts: Timeouts{Write: writeLimit}}
				guarded := g.identified(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { ended <- handler(w) }), nil)
				server := &http.Server{Protocols: protocols, Handler: guarded, ReadTimeout: time.Minute}
				go func() { _ = server.Serve(listener) }()
				defer func() { _ = server.Close() }()

				client := &http.Client{Transport: &http.Transport{Protocols: protocols, DialContext: listener.dial}}
				response, err := client.Post("http://gateway/", "application/json", strings.NewReader("{}"))
				testkit.Check(t, err)
				defer func() { _ = response.Body.Close() }()
				check(t, response.Body, ended)
			})
		})
	}
}

func send(w http.ResponseWriter, data []byte) error {
	if _, err := w.Write(data); err != nil {
		return err
	}
	return http.NewResponseController(w).Flush()
}

func TestAStreamMayBeSilentForLongerThanTheWriteLimit(t *testing.T) {
	overEachProtocol(t, func(w http.ResponseWriter) error {
		for range 3 {
			if err := send(w, []byte("a")); err != nil {
				return err
			}
			time.Sleep(10 * writeLimit)
		}
		return nil
	}, func(t *testing.T, body io.Reader, ended <-chan error) {
		got, err := io.ReadAll(body)
		if handlerErr := <-ended; string(got) != "aaa" || err != nil || handlerErr != nil {
			t.Errorf("the client read %q and %v, and the handler ended with %v", got, err, handlerErr)
		}
	})
}

func TestAClientThatStopsReadingIsCutOffAtTheWriteLimit(t *testing.T) {
	const silence = writeLimit + writeLimit/2
	overEachProtocol(t, func(w http.ResponseWriter) error {
		err := send(w, []byte("a"))
		time.Sleep(silence)
		for err == nil {
			err = send(w, bytes.Repeat([]byte("a"), 1<<10))
		}
		return err
	}, func(t *testing.T, _ io.Reader, ended <-chan error) {
		started := time.Now()
		err := <-ended
		if blocked := time.Since(started) - silence; blocked < writeLimit || blocked > writeLimit+writeLimit/10 {
			t.Errorf("the write failed after %s, with %v", blocked, err)
		}
	})
}
