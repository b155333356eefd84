version: 1
# The gateway's machine, by an address that the other machine reaches too.
nats: nats://baton-gateway:4222
listen: auto:7000
model: HuggingFaceTB/SmolLM2-135M-Instruct
