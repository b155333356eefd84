// Package console serves the operator's page. The page holds no data: it asks the REST API, with the operator's key.
package console

import (
	"embed"
	"net/http"
	"path"
)

//go:embed page/*.html page/*.css page/*.js page/*.svg
var page embed.FS

// contentPolicy allows nothing from elsewhere and no inline script, so that no text can become code.
const contentPolicy = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

// Register serves the page at /, and its files under /console/.
func Register(mux *http.ServeMux) {
	serve := func(w http.ResponseWriter, r *http.Request, name string) {
		w.Header().Set("Content-Security-Policy", contentPolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-cache")
		http.ServeFileFS(w, r, page, path.Join("page", name))
	}
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) { serve(w, r, "console.html") })
	mux.HandleFunc("GET /console/{file}", func(w http.ResponseWriter, r *http.Request) { serve(w, r, path.Base(r.PathValue("file"))) })
}
