"""A voice client: sends a transcript while it is being spoken, so that the answer starts as soon as the speaker stops.

From the repository's root:

pip install grpcio-tools
PYTHONPATH=proto python docs/examples/voice.py
"""

import os
import time
from collections.abc import Iterator

import grpc

# Compiles the file as it runs. For stubs of your own, use grpc_tools.protoc.
messages, services = grpc.protos_and_services("baton/v1/inference.proto")


def transcripts() -> Iterator[str]:
    """Stands in for a speech recognizer, which gives its best guess so far, and may correct earlier words."""
    for guess in ["What", "What is the", "What is the cap at all", "What is the capital of", "What is the capital of Japan?"]:
        time.sleep(0.3)
        yield guess


def updates() -> Iterator[object]:
    yield messages.ChatUpdate(start={"messages": [{"role": "user"}], "parameters": {"temperature": 0}})
    sent = ""
    for transcript in transcripts():
        if transcript.startswith(sent):
            yield messages.ChatUpdate(append=transcript.removeprefix(sent))
        else:
            yield messages.ChatUpdate(revise=transcript)
        sent = transcript
    yield messages.ChatUpdate(commit={})


def main() -> None:
    key = ("authorization", "Bearer " + os.environ.get("BATON_API_KEY", "none"))
    with grpc.insecure_channel(os.environ.get("BATON_GRPC", "127.0.0.1:9000")) as channel:
        for event in services.InferenceServiceStub(channel).ChatAhead(updates(), metadata=[key], timeout=60):
            print(event.delta.text, end="", flush=True)
            if event.finish.last:
                usage = event.finish.usage
                print(f"\nTTFT from the commit: {event.finish.record.ttft_ms:.0f} ms")
                print(f"{usage.cached_tokens} of {usage.prompt_tokens} prompt tokens were prefilled ahead")


if __name__ == "__main__":
    main()
