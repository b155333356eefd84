package download

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"time"
)

// connectTimeout is short, so that a host behind a firewall that drops packets costs only seconds.
const connectTimeout = 5 * time.Second

var client = &http.Client{Transport: &http.Transport{
	Proxy:               http.ProxyFromEnvironment,
	DialContext:         (&net.Dialer{Timeout: connectTimeout}).DialContext,
	TLSHandshakeTimeout: 2 * connectTimeout,
	// Requests are few and long, so reuse would gain little, and an idle connection would leave goroutines behind.
	DisableKeepAlives: true,
}}

// StatusError is a response with a status other than 200 or 206.
type StatusError struct {
	URL  string
	Code int
	// RetryAfter is the pause that the server asked for, or 0.
	RetryAfter time.Duration
}

func (e *StatusError) Error() string {
	return fmt.Sprintf("%s answered %d %s", e.URL, e.Code, http.StatusText(e.Code))
}

// Document describes a small file that is read into memory, such as one page of a listing.
type Document struct {
	URL      string
	Token    string // sent as a bearer token, but not to other hosts on a redirect
	MaxBytes int64
	Timeout  time.Duration
}

// Read requests the document, without retrying. An error status is returned as a *StatusError.
func (d Document) Read(ctx context.Context) (content []byte, header http.Header, err error) {
	ctx, cancel := context.WithTimeout(ctx, d.Timeout)
	defer cancel()
	response, err := get(ctx, d.URL, d.Token, "")
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = response.Body.Close() }()
	content, err = io.ReadAll(http.MaxBytesReader(nil, response.Body, d.MaxBytes))
	if err != nil {
		return nil, nil, fmt.Errorf("read %s: %w", response.Request.URL.Redacted(), err)
	}
	return content, response.Header, nil
}

// get requests url, or the part of it that byteRange names in the form of a Range header.
func get(ctx context.Context, url, token, byteRange string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("User-Agent", "baton")
	request.Header.Set("Accept-Encoding", "identity")
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	if byteRange != "" {
		request.Header.Set("Range", byteRange)
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK && response.StatusCode != http.StatusPartialContent {
		_ = response.Body.Close()
		return nil, &StatusError{URL: request.URL.Redacted(), Code: response.StatusCode, RetryAfter: retryAfter(response.Header, time.Now())}
	}
	return response, nil
}

// exhaustedQuota matches a RateLimit header with no requests remaining, such as `"api";r=0;t=55`.
// Hugging Face sends that header with every response, so the header asks for a pause only when r is 0.
var exhaustedQuota = regexp.MustCompile(`;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)`)

// retryAfter returns the pause that a response's headers ask for, or 0.
func retryAfter(header http.Header, now time.Time) time.Duration {
	value := header.Get("Retry-After")
	if quota := exhaustedQuota.FindStringSubmatch(header.Get("RateLimit")); quota != nil {
		value = quota[1]
	}
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	if date, err := http.ParseTime(value); err == nil {
		return max(0, date.Sub(now))
	}
	return 0
}
