# What the OpenAPI file says beyond the protos.
openapiOptions:
  file:
    - file: baton/v1/inference.proto
      option:
        info:
          title: Baton
          version: v1
          description: The REST form of baton.v1.InferenceService and OperatorService. The routes under /v1/ follow OpenAI's specification.
        securityDefinitions:
          security:
            key:
              type: TYPE_API_KEY
              in: IN_HEADER
              name: Authorization
              description: The word Bearer, a space and the key, if the gateway has keys.
        security:
          - securityRequirement:
              key: {}
