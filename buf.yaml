version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  except:
    # The unary and streaming form of a call share their messages.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
breaking:
  use:
    - FILE
