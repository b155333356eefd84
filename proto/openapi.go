// Package openapi holds the description of Baton's REST API.
package openapi

import _ "embed"

// Document is the generated OpenAPI file.
//
//go:embed baton.swagger.json
var Document string
