apiVersion: v2
name: baton
description: Serves a language model with prefill and decode on separate workers
type: application
version: 0.0.0-dev
appVersion: dev
kubeVersion: ">=1.30.0-0"
