package e2e

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/baton/baton/services/testkit"
)

// awaitKey waits until a gateway answers a key with a status.
func awaitKey(t *testing.T, url, key string, status int) {
	t.Helper()
	testkit.Eventually(t, fmt.Sprint(key, " gets ", status), func() bool {
		request := testkit.Must(http.NewRequestWithContext(t.Context(), http.MethodGet, url+"/v1/models", nil))
		request.Header.Set("Authorization", "Bearer "+key)
		response, err := http.DefaultClient.Do(request)
		check(t, err)
		check(t, response.Body.Close())
		return response.StatusCode == status
	})
}
