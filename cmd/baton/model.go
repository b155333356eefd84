package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/baton/baton/services/models"
)

type modelFlag struct {
	Model string `help:"@model.model" default:"${model}"`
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
