"""Streams an answer over gRPC. From the repository's root:

pip install grpcio-tools
PYTHONPATH=proto python docs/examples/python_grpc.py
"""

import os

import grpc


def main() -> None:
    # Compiles the file as it runs. For stubs of your own, use grpc_tools.protoc.
    messages, services = grpc.protos_and_services("baton/v1/inference.proto")
    request = messages.ChatRequest(
        messages=[{"role": "user", "content": "What is the capital of Japan?"}],
        parameters={"temperature": 0},
    )
    key = ("authorization", "Bearer " + os.environ.get("BATON_API_KEY", "none"))
    with grpc.insecure_channel(os.environ.get("BATON_GRPC", "127.0.0.1:9000")) as channel:
        for event in services.InferenceServiceStub(channel).ChatStream(request, metadata=[key], timeout=60):
            print(event.delta.text, end="", flush=True)
            if event.finish.last:
                print(f"\nTTFT: {event.finish.record.ttft_ms:.0f} ms")


if __name__ == "__main__":
    main()
