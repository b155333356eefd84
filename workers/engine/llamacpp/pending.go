package llamacpp

import (
	"errors"

	"github.com/baton/baton/kvtransfer"
)

// Truncate implements engine.Engine.
func (e *Engine) Truncate(int, int) error { return errOnlyWhole }

// Convert implements engine.Engine.
func (e *Engine) Convert([]byte, kvtransfer.Format, kvtransfer.Format) ([]byte, error) {
	return nil, errors.New("this model's KV cannot be converted")
}
