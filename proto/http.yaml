# The REST form of InferenceService.
type: google.api.Service
config_version: 3
http:
  rules:
    - selector: baton.v1.InferenceService.Generate
      post: /baton/v1/generate
      body: "*"
    - selector: baton.v1.InferenceService.GenerateStream
      post: /baton/v1/generate/stream
      body: "*"
    - selector: baton.v1.InferenceService.Chat
      post: /baton/v1/chat
      body: "*"
    - selector: baton.v1.InferenceService.ChatStream
      post: /baton/v1/chat/stream
      body: "*"
    - selector: baton.v1.InferenceService.Tokenize
      post: /baton/v1/tokenize
      body: "*"
    - selector: baton.v1.InferenceService.Detokenize
      post: /baton/v1/detokenize
      body: "*"
    - selector: baton.v1.InferenceService.Prefill
      post: /baton/v1/prefill
      body: "*"
    - selector: baton.v1.InferenceService.ListModels
      get: /baton/v1/models
    - selector: baton.v1.InferenceService.ListWorkers
      get: /baton/v1/workers
    - selector: baton.v1.InferenceService.GetStatus
      get: /baton/v1/status
    - selector: baton.v1.OperatorService.GetActivity
      get: /baton/v1/activity
    - selector: baton.v1.OperatorService.ListRequests
      get: /baton/v1/requests
    - selector: baton.v1.OperatorService.GetUsage
      get: /baton/v1/usage
    - selector: baton.v1.OperatorService.CheckLinks
      post: /baton/v1/check
      body: "*"
