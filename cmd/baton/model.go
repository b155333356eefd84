package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/baton/baton/services/models"
)

type modelFlag struct {
	Model string `help:"GGUF file, folder or Hugging Face repository with an optional :quant, or random:SHAPE for random weights." default:"${model}"`
}

type pullCommand struct {
	Spec string `arg:"" optional:"" name:"model" help:"The model; the same as --model."`
	modelFlag
}

func (c *pullCommand) Run(ctx context.Context, a app) error {
	model, err := models.Resolve(ctx, cmp.Or(c.Spec, c.Model), a.cacheDir, a.display)
	if err == nil {
		_, err = fmt.Println(model.Path)
	}
	return err
}
